// One process's trace, validated, and with its repeats left folded.
#pragma once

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
#include "trace/tables.h"

namespace gradblame::trace {

// With `Ends`, a trace is read as if the cap on its size had dropped all the segments that it may.
enum class Extent : uint8_t { Whole, Ends };

class Trace {
 public:
  static constexpr uint64_t kMaxFileSize = 4ULL << 30;
  static constexpr uint64_t kMaxChunkReferences = 1ULL << 27;
  static constexpr uint64_t kMaxLandmarkBytes = 1ULL << 35;
  static constexpr uint64_t kMaxMilestones = 1ULL << 26;

  using Visitor = std::function<void(Ordinal, const Event&)>;
  using GapVisitor = std::function<void(const Tallies&)>;
  // Called between the turns of a loop, each of which has the same events. Says whether to skip those that are left.
  using LoopVisitor = std::function<bool(uint64_t turns_done, uint64_t turns_left)>;

  // Both throw FormatError for what is no trace of a known version, or is past a limit. Damage further in only ends the
  // trace early.
  static Trace open(const std::filesystem::path& path, const std::shared_ptr<Pool>& pool = std::make_shared<Pool>(),
                    Extent extent = Extent::Whole);
  static Trace parse(std::string_view bytes);

  Trace(Trace&&) = default;
  Trace& operator=(Trace&&) = default;

  // Why evidence ends before the process did; empty if it does not.
  const std::string& cut_short() const { return cut_short_; }

  // Of the process that wrote it, when it was opened.
  Life life() const { return life_; }

  std::string_view property(const std::string& key) const;
  bool observed(Observation observation) const { return (observations_ >> static_cast<int>(observation) & 1) != 0; }
  std::string_view text(uint64_t id) const { return defined_->strings[id < defined_->strings.size() ? id : 0]; }
  const Frame& frame(FrameId id) const { return defined_->frames[id]; }
  const StackNode& stack(uint64_t id) const { return defined_->stacks[id < stack_count() ? id : 0]; }
  size_t frame_count() const { return defined_->frames.size(); }
  size_t stack_count() const { return defined_->stacks.size(); }

  // Sorted by place. Of two runs with the same place, the later one holds.
  const std::vector<SourceRun>& sources() const { return defined_->sources; }

  void visit_step_numbers(const std::function<void(const StepNumbers&)>& visit) const;

  Ordinal end() const { return end_; }
  // But for branches.
  void visit_landmarks(const Visitor& visit, const GapVisitor& resume_after_gap, const LoopVisitor& skips) const;
  void visit_landmarks_of(std::initializer_list<Kind> kinds, const Visitor& visit) const;
  void visit(Ordinal first, Ordinal last, const Visitor& visit) const;
  std::optional<Event> event_at(Ordinal ordinal) const;

  // Payloads are most of a trace and are seldom needed, so they stay in the file, and the events above may lack them.
  std::string payload_at(Ordinal ordinal) const;  // Throws FormatError if the file has been replaced meanwhile.
  size_t payload_size_at(Ordinal ordinal) const;

 private:
  friend class Parser;

  // The chunks up to the end of a backward, or some of them. A step that repeats is a phrase or two.
  struct Phrase {
    std::vector<const Chunk*> chunks{};
    uint64_t events = 0, kinds = 0;
    TensorId born = 0;
  };
  // A place to start reading from.
  struct Bookmark {
    size_t index;  // Into sequence_.
    Ordinal ordinal;
    TensorId newest;
  };
  struct SegmentStart {
    Bookmark at;
    std::optional<Tallies> after_gap{};
  };
  struct StoredPayload {
    Ordinal ordinal = 0;
    uint64_t position = 0;
    size_t size = 0, hash = 0;
  };

  Trace() = default;
  const StoredPayload* stored_payload_at(Ordinal ordinal) const;
  void visit_phrases(Bookmark& at, size_t end, uint64_t kinds, const Visitor& visit) const;
  size_t end_of(const SegmentStart& segment) const;

  std::filesystem::path path_;  // Empty if it was parsed from memory.
  std::shared_ptr<Pool> pool_;
  std::string cut_short_;
  Life life_ = Life::Ended;
  uint32_t observations_ = 0;

  std::map<std::string, std::string> properties_;
  const Definitions* defined_ = nullptr;
  std::string step_numbers_;  // As they are stored, which takes half the memory.

  std::vector<Phrase> phrases_;
  std::vector<uint32_t> sequence_;  // Of phrases.
  std::vector<Bookmark> bookmarks_{{0, 1, 0}};
  std::vector<SegmentStart> segments_{{{0, 1, 0}}};
  std::vector<StoredPayload> payloads_;
  Ordinal end_ = 1;
};

// A number that changes with every event, read from the file's header alone.
uint64_t tail_state_of(const std::filesystem::path& path);

}  // namespace gradblame::trace
