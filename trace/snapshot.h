// What `diff --values` compares of one step: the entries of a Snapshot event. docs/trace-format.md has the layout.
#pragma once

#include <cmath>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "trace/event.h"

namespace gradblame::trace {

// The numbers are stored: append, never reorder.
enum class SnapshotRole : uint8_t {
  // Of `parameter`, or of its shard that begins at `part`.
  Weight,    // Before the update
  Gradient,  // As the optimizer read it, less any scaler's factor
  Updated,   // The weight after the update
  Frozen,    // A weight that needs no gradient, once
  // Of values on the way to a loss.
  Data,        // Input `part` of `op` is made of no weight. numbers: a digest that adds up over samples, and its scale
  Draw,        // `op` drew random numbers
  Input,       // A tensor that is made of no weight. `op` reads it
  Result,      // Of `op`, made of `sources`
  Derivative,  // One result of a node of `op`, which got `sources`. parameter: the one that it goes straight to
  Unknown,     // Never stored
};

namespace snapshot_flag {
inline constexpr uint8_t kNarrow = 1U << 0;    // It has 16-bit numbers
inline constexpr uint8_t kShard = 1U << 1;     // It is one rank's part. The parts' sketches add up to the whole's
inline constexpr uint8_t kPartial = 1U << 2;   // The ranks' sketches add up to the whole's, though each has all of it
inline constexpr uint8_t kIntegers = 1U << 3;  // So it is exact; as a Result it has no sketch
inline constexpr uint8_t kTarget = 1U << 4;    // Data: `op` makes one number of it
inline constexpr uint8_t kDrawn = 1U << 5;     // Data: it was made of random numbers in this step
}  // namespace snapshot_flag

struct SnapshotEntry {
  SnapshotRole role = SnapshotRole::Weight;
  uint8_t flags = 0;
  TensorId parameter = 0;
  Ordinal op = 0;
  uint64_t part = 0;
  uint64_t count = 0;               // Of the whole tensor's numbers.
  std::vector<uint32_t> sources{};  // Earlier entries of the event.
  float norm = NAN;                 // Of the numbers that this rank has; NaN if it was not read.
  std::vector<float> numbers{};     // A sketch; empty if it was not read.

  bool has(uint8_t bit) const { return (flags & bit) != 0; }
};

std::string encode_snapshot(std::span<const SnapshotEntry> entries);
std::vector<SnapshotEntry> decode_snapshot(std::string_view bytes);  // Throws FormatError.

}  // namespace gradblame::trace
