// When a fault of the loop began.
#pragma once

#include <cstdint>

namespace gradblame {

struct HabitOnset {
  uint64_t step = 0;
  bool is_late = false;  // Audited steps before it did not have the fault.

  uint64_t late_step() const { return is_late ? step : 0; }
};

}  // namespace gradblame
