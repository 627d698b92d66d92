// The trace file as the writer sees it: a tail that survives a kill, and blocks appended behind it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "trace/format.h"

namespace gradblame::trace {

class Sink {
 public:
  static constexpr uint32_t kTailCapacity = 128 * 1024;

  struct Extent {
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t size() const { return end - begin; }
  };

  // Takes the next free number in `folder`, so no file is overwritten. Failures throw std::system_error.
  Sink(const std::string& folder, bool use_mapping);
  ~Sink();
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;

  const std::string& path() const { return path_; }
  uint64_t size() const { return size_; }
  char* tail() { return head_ + sizeof(FileHeader); }

  // Makes the tail's first `bytes` part of the trace. Without a mapping they reach the file at flush().
  void commit(uint32_t bytes);
  void flush();

  // Appends the block that the tail became, and empties the tail.
  void publish(std::string_view payload);
  uint32_t next_block() const { return next_block_; }

  // Replaces the file by one with only these parts of its blocks. The tail must be empty.
  void keep_only(const std::vector<Extent>& extents);

  void note_stop(std::string_view reason) noexcept;

 private:
  FileHeader& header() { return *reinterpret_cast<FileHeader*>(head_); }
  void adopt(int descriptor);
  void release() noexcept;

  bool use_mapping_;
  std::string path_;
  int descriptor_ = -1;
  char* head_ = nullptr;
  std::vector<char> unmapped_head_;
  uint64_t size_ = 0;
  uint32_t next_block_ = 0;
  uint32_t committed_ = 0;
  uint32_t flushed_ = 0;
};

}  // namespace gradblame::trace
