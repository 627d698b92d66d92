// The parts of a trace that the ranks of a job mostly have in common, and the pool in which they are held once.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "trace/event.h"

namespace gradblame::trace {

// Whole lines of a source file, from `line` on.
struct SourceRun {
  StringId file;
  uint32_t line;
  std::string_view text;

  std::pair<StringId, uint32_t> place() const { return {file, line}; }
  bool operator==(const SourceRun&) const = default;
};

struct Definitions {
  std::vector<std::string_view> strings{1};
  std::vector<Frame> frames{1};
  std::vector<StackNode> stacks{1};
  std::vector<SourceRun> sources;
  std::deque<std::string> texts;  // Owns the bytes behind the views.
};

constexpr uint64_t bit_of(Kind kind) { return 1ULL << static_cast<int>(kind); }

struct Chunk {
  struct Landmark {
    TensorId born;
    uint32_t offset;
    uint16_t index;
    Kind kind;
  };

  explicit Chunk(std::string_view stored);  // Throws FormatError.

  std::string bytes;
  uint32_t events = 0;
  TensorId born = 0;
  std::vector<Landmark> landmarks;
  uint64_t kinds = 0;  // A bit for each kind among the landmarks.
  uint32_t landmark_bytes = 0, milestones = 0;
  StackId highest_stack = 0;
  StringId highest_name = 0;
};

// Several threads may use it at once. What it gives lives as long as it does.
class Pool {
 public:
  const Chunk& chunk(std::string_view bytes);
  const Definitions& intern(std::unique_ptr<Definitions> definitions);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string_view, std::unique_ptr<Chunk>> chunks_;
  std::unordered_multimap<size_t, std::unique_ptr<Definitions>> definitions_;  // By a hash.
};

}  // namespace gradblame::trace
