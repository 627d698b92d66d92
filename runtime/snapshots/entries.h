// A snapshot's entries, from their readings to their event.
#pragma once

#include "runtime/ledger/samples.h"
#include "runtime/values/pending.h"
#include "trace/snapshot.h"

namespace gradblame::runtime::snapshots {

using trace::SnapshotEntry;
using trace::SnapshotRole;
namespace snapshot_flag = trace::snapshot_flag;

// More than so many in one step are not read.
inline constexpr size_t kMostSketchedValues = 1U << 14;

struct OpenEntry {
  SnapshotEntry entry;
  ledger::Sample sample{};
  Reading norm{}, scale{};  // Its numbers are divided by the second, if that is known.
  Readings digest{};

  void fill_in();  // If its readings have arrived, leaves only the entry, which is far smaller.
};

// These read, and so are not called under the lock. They take what dense_numbers_of() gave, or null.
OpenEntry sketch_of(SnapshotEntry entry, const c10::TensorImpl* numbers, const Piece& piece);
OpenEntry sketch_of(SnapshotEntry entry, const c10::TensorImpl* numbers);
OpenEntry digest_of(const c10::TensorImpl* data);  // Of any type.

// All that lasts until the next step.
struct Snapshot {
  std::vector<OpenEntry> entries;
  ska::flat_hash_map<const void*, std::vector<uint32_t>> gradients_for;  // By the node that gets them.
  size_t derivatives = 0;
  uint32_t backwards = 0;  // Whose values were followed.
  uint32_t flags = 0;

  void write_out(Session& session, Event event, Ordinal step);
};

}  // namespace gradblame::runtime::snapshots
