// The trace file as the writer sees it: a tail that survives a kill, and blocks appended behind it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "trace/format.h"
#include "trace/own_file.h"

namespace gradblame::trace {

class Sink {
 public:
  static constexpr uint32_t kTailCapacity = 128 * 1024;

  struct Extent {
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t size() const { return end - begin; }
  };
  using Piece = std::variant<Extent, std::string_view>;  // Blocks of the present file, or the payload of a new one.

  // Takes the next free number in `folder`, so no file is overwritten. Failures throw std::system_error.
  Sink(const std::string& folder, bool use_mapping);
  ~Sink();
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;

  const std::string& path() const { return file_->path(); }
  uint64_t size() const { return size_; }
  char* tail() { return head_ + sizeof(FileHeader); }

  // Makes the tail's first `bytes` part of the trace. Without a mapping they reach the file at flush().
  void commit(uint32_t bytes);
  void flush();

  // Appends the block that the tail became, and empties the tail.
  void publish(std::string_view payload);
  uint32_t next_block() const { return next_block_; }

  // Replaces the file by one with only these blocks. The tail must be empty.
  void rewrite(const std::vector<Piece>& pieces);

  // Takes the trace from those who cannot read `source`.
  void hide_like(const std::string& source);

  void note_stop(std::string_view reason) noexcept;

 private:
  FileHeader& header() { return *reinterpret_cast<FileHeader*>(head_); }
  void map_head();
  void unmap_head() noexcept;

  bool use_mapping_;
  std::unique_ptr<OwnFile> file_;
  char* head_ = nullptr;
  std::vector<char> unmapped_head_;
  uint64_t size_ = 0;
  uint32_t next_block_ = 0;
  uint32_t committed_ = 0;
  uint32_t flushed_ = 0;
  uint32_t tail_checksum_ = 0;
};

}  // namespace gradblame::trace
