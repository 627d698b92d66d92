// Reads and validates one process's trace, without expanding its repeats.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trace/codec.h"
#include "trace/event.h"
#include "trace/format.h"
#include "trace/life.h"
#include "trace/step_numbers.h"

namespace gradblame::trace {

// Whole lines of a source file, from `line` on.
struct SourceRun {
  StringId file;
  uint32_t line;
  std::string_view text;

  std::pair<StringId, uint32_t> place() const { return {file, line}; }
};

class Trace {
 public:
  static constexpr uint64_t kMaxFileSize = 4ULL << 30;
  static constexpr uint64_t kMaxChunkReferences = 1ULL << 27;
  static constexpr uint64_t kMaxLandmarkBytes = 1ULL << 35;
  static constexpr uint64_t kMaxMilestones = 1ULL << 26;

  using Visitor = std::function<void(Ordinal, const Event&)>;
  using GapVisitor = std::function<void(const Tallies&)>;

  // Both throw FormatError for what is no trace of a known version, or is past a limit. Damage further in only ends the
  // trace early.
  static Trace open(const std::filesystem::path& path);
  static Trace parse(std::string_view bytes);

  Trace(Trace&&) = default;
  Trace& operator=(Trace&&) = default;

  // Why evidence ends before the process did; empty if it does not.
  const std::string& cut_short() const { return cut_short_; }

  // Of the process that wrote it, when it was opened.
  Life life() const { return life_; }

  std::string_view property(const std::string& key) const;
  bool observed(Observation observation) const;
  std::string_view text(uint64_t id) const { return id < strings_.size() ? strings_[id] : std::string_view(); }
  const Frame& frame(FrameId id) const { return frames_[id]; }
  const StackNode& stack(uint64_t id) const { return stacks_[id < stacks_.size() ? id : 0]; }
  size_t frame_count() const { return frames_.size(); }
  size_t stack_count() const { return stacks_.size(); }

  // Sorted by place. Of two runs with the same place, the later one holds.
  const std::vector<SourceRun>& sources() const { return sources_; }

  std::vector<StepNumbers> step_numbers() const;

  Ordinal end() const { return end_; }
  void visit_landmarks(const Visitor& visit, const GapVisitor& resume_after_gap) const;  // But for branches.
  void visit_landmarks_of(std::initializer_list<Kind> kinds, const Visitor& visit) const;
  void visit(Ordinal first, Ordinal last, const Visitor& visit) const;
  std::optional<Event> event_at(Ordinal ordinal) const;

 private:
  struct Chunk {
    struct Landmark {
      TensorId born;
      uint32_t offset;
      uint16_t index;
      Kind kind;
    };
    std::string_view bytes;
    uint32_t events = 0;
    TensorId born = 0;
    std::vector<Landmark> landmarks{};
    uint64_t kinds = 0;  // A bit for each kind among the landmarks.
    uint32_t landmark_bytes = 0, milestones = 0;
  };
  // A place to start reading from.
  struct Bookmark {
    size_t reference;
    Ordinal ordinal;
    TensorId newest;
  };

  Trace() = default;
  void read_blocks(std::string_view blocks, const FileHeader& header, std::string_view tail);
  void read_block(std::string_view payload);
  void start_segment(Cursor& cursor);
  void read_tail(std::string_view tail);
  void read_definition(std::string_view record);
  void add_chunk(std::string_view bytes);
  void add_reference(size_t chunk);
  size_t end_of(size_t bookmark) const;
  void visit_kinds(uint64_t kinds, const Visitor& visit, const GapVisitor& resume_after_gap) const;

  std::deque<std::string> storage_;  // Owns the bytes behind every string_view.
  std::string cut_short_;
  Life life_ = Life::Ended;
  uint32_t version_ = kFormatVersion;

  std::map<std::string, std::string_view> properties_;
  std::vector<std::string_view> strings_{1};
  std::vector<Frame> frames_{1};
  std::vector<StackNode> stacks_{1};
  std::vector<uint32_t> stack_depths_{0};
  std::vector<SourceRun> sources_;
  std::string step_numbers_;  // As they are stored, which takes half the memory.

  std::vector<Chunk> chunks_;
  std::vector<uint32_t> references_;
  std::vector<Bookmark> bookmarks_{{0, 1, 0}};
  std::map<size_t, Tallies> gaps_;  // By the bookmark that follows.
  size_t segment_first_chunk_ = 0;
  uint64_t next_block_ = 0;
  uint64_t landmark_bytes_ = 0, milestones_ = 0;
  Ordinal end_ = 1;
  TensorId newest_ = 0;
};

// A number that changes with every event, read from the file's header alone.
uint64_t tail_state_of(const std::filesystem::path& path);

}  // namespace gradblame::trace
