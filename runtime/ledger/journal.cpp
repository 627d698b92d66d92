#include "runtime/ledger/journal.h"

#include "runtime/core/stacks.h"
#include "runtime/ledger/ledger.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::ledger {
namespace {

// A step with more ends its audit, which would otherwise take ever more memory.
constexpr size_t kMostEntriesOfStep = 1U << 18;

// Leaves only the entry, which is far smaller than its sample.
void fill_in_numbers(PendingEntry& pending) {
  if (pending.readings.empty()) return;
  std::vector<float>& numbers = pending.entry.numbers;
  if (!pending.piece.whole.empty()) {
    numbers = pending.sample.sketch();
  } else if (std::ranges::all_of(pending.readings, &Reading::is_known)) {
    for (const Reading& each : pending.readings) numbers.push_back(static_cast<float>(each.number()));
  }
  pending = {std::move(pending.entry)};
}

}  // namespace

void Draft::add(AuditEntry entry, std::vector<Reading> readings) {
  entries_.push_back({.entry = std::move(entry), .readings = std::move(readings)});
}

void Draft::add_for_each_piece(const AuditEntry& entry, const Contents& contents) {
  for (const Piece& piece : contents.pieces) {
    add(entry);
    entries_.back().entry.parameter = piece.parameter;
  }
}

void Draft::add_sketches(const AuditEntry& entry, const Contents& contents, const Place& place) {
  for (const Piece& piece : contents.pieces) {
    AuditEntry& added = entries_.emplace_back(PendingEntry{entry, place, piece}).entry;
    added.parameter = piece.parameter;
    added.flags |=
        (format_flag(place.type) != 0 ? audit_flag::kNarrow : 0) | (contents.shards > 1 ? audit_flag::kShard : 0);
    if (entry.role == AuditRole::Applied) added.part = position_of_corner(piece);
  }
}

void Draft::add_state(const Buffer& buffer, uint8_t flags) {
  add_sketches({.role = AuditRole::State, .flags = flags, .buffer = buffer.id}, *buffer.contents, buffer.place);
}

void Draft::commit() {
  if (entries_.empty()) return;
  for (PendingEntry& each : entries_) {
    if (!each.place) continue;
    each.sample = Sample(*each.place, each.piece);
    each.readings = {each.sample.reading};
    each.place.reset();
  }
  with_session([&](Session& session) { commit(session); });
}

void Draft::commit(Session& session) {
  std::vector<PendingEntry>& all = session.table<Journal>().entries;
  if (all.size() + entries_.size() > kMostEntriesOfStep) {
    entries_.clear();
    if (has_open_audit.exchange(false))
      all.push_back({{.role = AuditRole::End, .at = session.writer().next_ordinal()}});
  }
  for (PendingEntry& each : entries_) {
    each.entry.at = session.writer().next_ordinal();
    all.push_back(std::move(each));
  }
  entries_.clear();
  size_t& filled = session.table<Journal>().filled_in;
  for (; filled < all.size() && std::ranges::all_of(all[filled].readings, &Reading::is_ready); ++filled)
    fill_in_numbers(all[filled]);
}

bool Journal::is_optimizer_at_work(Session& session, bool clears) const {
  return !steps.empty() && (!steps.back().is_read_late || steps.back().has_written_weights ||
                            (!clears && session.table<Stacks>().traits(current_stack(session)).in_optimizer));
}

bool Journal::take_for_step(trace::TensorId owner, uint32_t optimizer) {
  const auto step = std::ranges::find(steps, optimizer, &OpenStep::optimizer);
  return step == steps.end() || step->applied.insert(owner).second;
}

void Journal::note_read(Session& session) {
  if (std::exchange(has_read, true)) return;
  Draft draft;
  draft.add({.role = AuditRole::Read, .stack = current_stack(session)});
  draft.commit(session);
}

void Journal::write_out(Session& session) {
  buffers.sweep();
  if (entries.empty()) return;
  filled_in = 0;
  Readings readings;
  for (const PendingEntry& each : entries) readings.insert(readings.end(), each.readings.begin(), each.readings.end());
  session.table<PendingReadings>().when_ready(
      session, std::move(readings), [pending = std::exchange(entries, {})](Session& later, const Readings&) mutable {
        std::vector<AuditEntry> ready;
        ready.reserve(pending.size());
        for (PendingEntry& each : pending) {
          fill_in_numbers(each);
          ready.push_back(std::move(each.entry));
        }
        later.emit({.kind = Kind::Audit, .payload = trace::encode_audit(ready)});
      });
}

}  // namespace gradblame::runtime::ledger
