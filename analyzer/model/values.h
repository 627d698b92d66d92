// What a trace says of the values of one parameter and of one backward. Classes are Operand's flags.
#pragma once

#include <cstdint>

#include "trace/event.h"

namespace gradblame {

inline constexpr uint32_t kNone = UINT32_MAX;

// The op whose derivative made a gradient zero or not finite.
struct Turned {
  trace::Ordinal op = 0;            // 0 if ops were not checked.
  uint16_t classes = 0;             // With the type that it happened in.
  bool is_only_first_seen = false;  // It was so already, after derivatives that were not read.

  bool operator==(const Turned&) const = default;
};

struct ParameterValues {
  uint32_t zeroed_in = kNone;  // The last backward that gave it zeros, of those that can best show why.
  Turned zeroed{};

  uint32_t digest = 0, moved_digest = 0;  // Before the first step, and after the first that moved it; 0 if not read.
  trace::Ordinal moved_by = 0;            // That step; 0 if none was seen to.
  uint16_t first_classes = 0;
  trace::Ordinal spoiled_by = 0;  // The step after which it was first seen not to be finite.
  uint16_t spoiled_classes = 0;
  trace::Ordinal lost_after = 0;  // Its last step, if it was freed before a doubt from a device could be settled.
  uint32_t unread_steps = 0;      // Before either of those steps: its steps after which it was not read.

  bool operator==(const ParameterValues&) const = default;
};

}  // namespace gradblame
