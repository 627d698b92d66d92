#include "trace/segments.h"

#include <stdexcept>
#include <utility>

#include "trace/codec.h"

namespace gradblame::trace {
namespace {

bool reads_lasting(const Event& event) { return !event.inputs.empty() && event.inputs[0].has(Operand::kLasting); }

// These hold for the rest of the run, and refer to no other event.
bool is_declaration(const Event& event) {
  switch (event.kind) {
    case Kind::Module:
    case Kind::Child:
    case Kind::Parameter:
    case Kind::Buffer:
    case Kind::Optimizer:
    case Kind::Updated:
    case Kind::World:
    case Kind::Group:
    case Kind::Wrap:
    case Kind::Reducer:
    case Kind::Unit:
    case Kind::Failure:
    case Kind::Unobserved:
    case Kind::Schedule:
    case Kind::Resumed:
      return true;
    case Kind::StandIn:
      return reads_lasting(event);
    default:
      return false;
  }
}

bool is_switch(const Event& event) { return event.kind == Kind::RequiresGrad && reads_lasting(event); }

}  // namespace

bool outlasts_its_segment(const Event& event) { return is_declaration(event) || is_switch(event); }

void Segment::add_block(uint64_t end, std::string_view definitions) {
  extent_.end = end;
  definitions_ += definitions;
}

void Segment::note(const Event& event) {
  if (is_declaration(event)) keep(event);
  if (is_declaration(event) || event.has(flag::kFailed)) holds_news_ = true;
  // Weights turn bad once, and the segment where they did has the cause.
  if (event.kind == Kind::WeightValues && event.inputs[0].has(Operand::kNonFinite)) holds_news_ = true;
  if (is_switch(event)) last_switches_[event.inputs[0].id] = event;
}

void Segment::keep(const Event& event) {
  const std::string bytes = encoded(event, newest_);
  append_varint(declarations_, (bytes.size() << 1) | 1);
  declarations_ += bytes;
}

void Segment::condense() {
  for (const auto& [tensor, event] : std::exchange(last_switches_, {})) keep(event);
  if (!definitions_.empty() || !declarations_.empty()) {
    remainder_ = start_;
    append_text(remainder_, std::exchange(definitions_, {}));
    remainder_ += std::exchange(declarations_, {});
  }
  extent_.end = extent_.begin + (remainder_.empty() ? 0 : sizeof(BlockHeader) + remainder_.size());
  is_condensed_ = true;
}

void Segment::drop_oldest(std::vector<Segment>& segments, Sink& sink, uint64_t max_size) {
  uint64_t size = sink.size();
  const auto condense_while = [&](uint64_t target, const auto& may_go) {
    for (size_t index = 1; index + kSegmentsKeptAtEnd < segments.size() && size > target; ++index) {
      Segment& segment = segments[index];
      if (segment.is_condensed_ || !may_go(segment)) continue;
      size -= segment.size();
      segment.condense();
      size += segment.size();
    }
  };
  // A late fault is explained from the latest steps, and an early one from those in which something new happened.
  const auto is_old = [&](const Segment& segment) { return segment.extent_.end + max_size / 4 < sink.size(); };
  condense_while(max_size / 2, [&](const Segment& segment) { return is_old(segment) && !segment.holds_news_; });
  condense_while(max_size / 2, is_old);
  condense_while(max_size * 3 / 4, [](const Segment&) { return true; });
  if (size > max_size) throw std::runtime_error("the trace reached --max-size and has no steps left to drop");

  std::erase_if(segments, [](const Segment& segment) { return segment.size() == 0; });
  std::vector<Sink::Piece> pieces;
  pieces.reserve(segments.size());
  for (const Segment& segment : segments)
    pieces.push_back(segment.remainder_.empty() ? Sink::Piece(segment.extent_) : Sink::Piece(segment.remainder_));
  sink.rewrite(pieces);
  uint64_t position = segments.front().extent_.begin;
  for (Segment& segment : segments) {
    segment.extent_ = {position, position + segment.size()};
    position = segment.extent_.end;
    std::string().swap(segment.remainder_);
  }
}

}  // namespace gradblame::trace
