// The `value` of a Label event. The numbers are stored: append, never reorder.
#pragma once

#include <cstdint>

namespace gradblame::trace {

enum class LabelKind : uint8_t {
  Loss = 1,        // inputs[0] is the loss of that name
  Step,            // What follows belongs to a step of that name
  ExpectedUnused,  // inputs[0] may go without a gradient; the name says why
};

}  // namespace gradblame::trace
