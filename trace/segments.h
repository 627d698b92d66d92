// Keeps a trace under its cap. A segment is a run of blocks that share chunks, and so can only be dropped together.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "trace/event.h"
#include "trace/sink.h"

namespace gradblame::trace {

// The first segment and so many of the last are never dropped.
inline constexpr size_t kSegmentsKeptAtEnd = 2;

bool outlasts_its_segment(const Event& event);

class Segment {
 public:
  // `start` is what its first block begins with.
  Segment(uint64_t position, std::string start, TensorId newest)
      : extent_{position, position}, start_(std::move(start)), newest_(newest) {}

  uint64_t size() const { return extent_.size(); }
  void add_block(uint64_t end, std::string_view definitions);
  void note(const Event& event);

  // Shortens the file to half the cap, so that the copying stays rare. Throws if it cannot get under the cap.
  static void drop_oldest(std::vector<Segment>& segments, Sink& sink, uint64_t max_size);

 private:
  void keep(const Event& event);
  void condense();

  Sink::Extent extent_;
  std::string start_;
  TensorId newest_;
  bool holds_news_ = false, is_condensed_ = false;

  // What later segments refer to, and so outlasts the steps of this one.
  std::string definitions_, declarations_;
  std::map<TensorId, Event> last_switches_;
  std::string remainder_;  // The same as one block's payload, until that is in the file.
};

}  // namespace gradblame::trace
