// The tensors of a step's forwards, and which were made of which. Only those that lead to a loss are kept, so that
// an evaluation or a log line between two steps is not compared.
#pragma once

#include <array>

#include "runtime/snapshots/entries.h"

namespace gradblame::runtime::snapshots {

struct FollowedValues {
  static constexpr size_t kMostValues = 1U << 17;

  struct Value {
    bool is_of_weights = false;
    Ordinal drawn_by = 0;  // Of data: the op that drew what it is made of. Else: its own op, if that drew.
    std::vector<uint32_t> sources{};
    std::optional<OpenEntry> sketch{}, digest{};
    std::optional<uint32_t> entry{};  // In the snapshot.
    bool is_kept = false;
  };

  std::deque<Value> values;
  ska::flat_hash_map<trace::TensorId, uint32_t> by_tensor;
  ska::flat_hash_map<const void*, uint32_t> last_write;  // By memory, which other views may show.
  std::array<size_t, 2> readings{};                      // With grad mode off, and on.

  uint32_t add(trace::TensorId tensor, Value value);
  bool take_reading(bool has_graph) { return readings.at(has_graph ? 1 : 0)++ < kMostSketchedValues; }
  void keep_way_to(const std::vector<Operand>& roots, Snapshot& snapshot);
};

}  // namespace gradblame::runtime::snapshots
