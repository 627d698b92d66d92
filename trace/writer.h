// Writes one process's trace. Not thread-safe: the caller holds a lock.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "trace/event.h"
#include "trace/format.h"
#include "trace/segments.h"
#include "trace/sink.h"
#include "trace/step_numbers.h"

namespace gradblame::trace {

struct WriterOptions {
  uint64_t max_size = 256ULL << 20;
  bool use_mapping = true;
};

class Writer {
 public:
  explicit Writer(const std::string& folder, WriterOptions options = {});

  // Each call defines a new id; interning is the caller's job.
  StringId define(std::string_view text);
  FrameId define(const Frame& frame);
  StackId define(const StackNode& node);
  void add_source(StringId file, uint32_t first_line, std::string_view lines);
  void set_property(std::string_view key, std::string_view value);
  void add_numbers(const StepNumbers& numbers);

  Ordinal append(const Event& event);
  Ordinal next_ordinal() const { return next_ordinal_; }

  const std::string& path() const { return sink_.path(); }
  void hide_like(const std::string& source) { sink_.hide_like(source); }
  void note_stop(std::string_view reason) noexcept { sink_.note_stop(reason); }

 private:
  struct TextHash {
    using is_transparent = void;
    size_t operator()(std::string_view text) const { return std::hash<std::string_view>{}(text); }
  };

  void add_definition(const std::string& record);
  void add_record(std::string_view record, bool is_definition);
  bool begins_iteration(const Event& event);
  void end_chunk();
  void end_run();
  bool segment_is_full(uint64_t times) const;
  void publish(bool ends_segment = false);
  void start_block(bool starts_segment);

  WriterOptions options_;
  Sink sink_;
  uint32_t strings_ = 0, frames_ = 0, stacks_ = 0;
  Ordinal next_ordinal_ = 1;
  TensorId newest_ = 0;
  Tallies tallies_;
  bool has_stepped_ = false;
  std::vector<char> scratch_;

  uint32_t tail_size_ = 0;
  std::string block_start_, definitions_, chunk_, references_;
  std::string step_numbers_;  // Definitions too, but they are dropped with their steps.
  uint32_t chunk_events_ = 0;
  std::array<std::pair<uint64_t, Ordinal>, 256>
      recent_ops_{};  // By a hash of the site: the site, and when it last ran.
  uint32_t run_first_ = 0, run_length_ = 0;

  std::unordered_map<std::string, uint32_t, TextHash, std::equal_to<>> dictionary_;
  uint64_t dictionary_bytes_ = 0;
  std::vector<Segment> segments_;
};

}  // namespace gradblame::trace
