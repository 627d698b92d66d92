// The loss, the gradient's norm and the rate of one step. docs/trace-format.md has the layout.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "trace/codec.h"

namespace gradblame::trace {

// They differ in every step, so they are a definition and no event, which would keep the steps from repeating.
struct StepNumbers {
  uint32_t optimizer = 0;
  uint32_t step = 0;  // Among its Step events, from 1.
  std::optional<float> loss{};
  // A rank's norm of shards is scaled so that the mean of all ranks' squares is the square of the whole's.
  std::optional<float> norm{}, clipped_norm{};  // The second only if the optimizer read another gradient.
  std::optional<float> rate{};
  bool is_from_clip = false;  // The program's own clipping gave `norm`.

  bool operator==(const StepNumbers&) const = default;
};

void append_step_numbers(std::string& out, const StepNumbers& numbers);
StepNumbers read_step_numbers(Cursor& cursor);

}  // namespace gradblame::trace
