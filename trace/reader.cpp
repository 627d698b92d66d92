#include "trace/reader.h"

#include <algorithm>
#include <fstream>

#include "trace/loops.h"

namespace gradblame::trace {

std::string_view Trace::property(const std::string& key) const {
  const auto found = properties_.find(key);
  return found == properties_.end() ? std::string_view() : found->second;
}

void Trace::visit_step_numbers(const std::function<void(const StepNumbers&)>& visit) const {
  for (Cursor cursor(step_numbers_); !cursor.done();) visit(read_step_numbers(cursor));
}

size_t Trace::end_of(const SegmentStart& segment) const {
  return &segment != &segments_.back() ? std::next(&segment)->at.index : sequence_.size();
}

void Trace::visit_landmarks(const Visitor& visit, const GapVisitor& resume_after_gap, const LoopVisitor& skips) const {
  const uint64_t kinds = ~bit_of(Kind::Branch);
  const auto ends_backward = [&](uint32_t phrase) { return (phrases_[phrase].kinds & bit_of(Kind::BackwardEnd)) != 0; };
  for (const SegmentStart& segment : segments_) {
    if (segment.after_gap) resume_after_gap(*segment.after_gap);
    Bookmark at = segment.at;
    for (const Loop& loop : find_loops(std::span(sequence_).first(end_of(segment)).subspan(at.index), ends_backward)) {
      visit_phrases(at, segment.at.index + loop.first, kinds, visit);
      for (size_t turn = 0; turn < loop.times && !skips(turn, loop.times - turn); ++turn)
        visit_phrases(at, at.index + loop.period, kinds, visit);
      visit_phrases(at, segment.at.index + loop.end(), 0, visit);
    }
    visit_phrases(at, end_of(segment), kinds, visit);
  }
}

void Trace::visit_landmarks_of(std::initializer_list<Kind> kinds, const Visitor& visit) const {
  uint64_t wanted = 0;
  for (const Kind kind : kinds) wanted |= bit_of(kind);
  for (const SegmentStart& segment : segments_) {
    Bookmark at = segment.at;
    visit_phrases(at, end_of(segment), wanted, visit);
  }
}

void Trace::visit_phrases(Bookmark& at, size_t end, uint64_t kinds, const Visitor& visit) const {
  Event event;
  for (; at.index < end; ++at.index) {
    const Phrase& phrase = phrases_[sequence_[at.index]];
    if ((phrase.kinds & kinds) == 0) {
      at.ordinal += phrase.events;
      at.newest += phrase.born;
      continue;
    }
    for (const Chunk* chunk : phrase.chunks) {
      for (size_t index = 0; (chunk->kinds & kinds) != 0 && index < chunk->landmarks.size(); ++index) {
        const Chunk::Landmark& landmark = chunk->landmarks[index];
        if ((bit_of(landmark.kind) & kinds) == 0) continue;
        Cursor cursor(std::string_view(chunk->bytes).substr(landmark.offset));
        TensorId newest = at.newest + landmark.born;
        decode(cursor, newest, event);
        visit(at.ordinal + landmark.index, event);
      }
      at.ordinal += chunk->events;
      at.newest += chunk->born;
    }
  }
}

void Trace::visit(Ordinal first, Ordinal last, const Visitor& visit) const {
  auto next = std::ranges::upper_bound(bookmarks_.begin() + 1, bookmarks_.end(), first, {}, &Bookmark::ordinal);
  Event event;
  for (Bookmark at = *std::prev(next); at.index < sequence_.size(); ++at.index) {
    while (next != bookmarks_.end() && next->index == at.index) at = *next++;  // It may follow a gap.
    for (const Chunk* chunk : phrases_[sequence_[at.index]].chunks) {
      if (at.ordinal + chunk->events <= first) {
        at.ordinal += chunk->events;
        at.newest += chunk->born;
        continue;
      }
      for (Cursor cursor(chunk->bytes); !cursor.done(); ++at.ordinal) {
        if (at.ordinal > last) return;
        decode(cursor, at.newest, event);
        if (at.ordinal >= first && event.kind != Kind::Unknown) visit(at.ordinal, event);
      }
    }
  }
}

std::optional<Event> Trace::event_at(Ordinal ordinal) const {
  std::optional<Event> found;
  visit(ordinal, ordinal, [&](Ordinal, const Event& event) { found = event; });
  return found;
}

const Trace::StoredPayload* Trace::stored_payload_at(Ordinal ordinal) const {
  const auto found = std::ranges::lower_bound(payloads_, ordinal, {}, &StoredPayload::ordinal);
  return found != payloads_.end() && found->ordinal == ordinal ? &*found : nullptr;
}

std::string Trace::payload_at(Ordinal ordinal) const {
  const StoredPayload* stored = stored_payload_at(ordinal);
  if (stored == nullptr) return event_at(ordinal).value_or(Event{}).payload;
  std::string payload(stored->size, '\0');
  std::ifstream file(path_, std::ios::binary);
  file.seekg(static_cast<std::streamoff>(stored->position)).read(payload.data(), std::ssize(payload));
  if (std::hash<std::string_view>{}(payload) != stored->hash) throw FormatError("it changed while it was read");
  return payload;
}

size_t Trace::payload_size_at(Ordinal ordinal) const {
  const StoredPayload* stored = stored_payload_at(ordinal);
  return stored != nullptr ? stored->size : payload_at(ordinal).size();
}

}  // namespace gradblame::trace
