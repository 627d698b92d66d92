// The loop applies other gradients than it means to.
#pragma once

#include "analyzer/advice/faults/habit_onset.h"
#include "analyzer/model/process.h"

namespace gradblame {

struct NeverCleared {
  ParameterList parameters;
  const Step *previous, *step;  // `step` is the first to apply what `previous` had applied already.
  size_t backward;              // The first between them.
  bool is_in_own_sum;           // The loop keeps the sum in tensors of its own.
  StackId own_sum;              // The line that adds to those, if it was seen.
  bool defers_updates = false;  // The optimizer does not update the weights at every step().
};

struct DroppedBackwards {
  ParameterList parameters{};
  const Step* step;
  size_t backward;  // The first of them.
  size_t dropped, kept;
  StackId stack = 0;  // 0 if no line was seen to do it.
  bool is_overwritten = false;
};

struct LeakedGradient {
  ParameterList parameters{};
  const Backward *foreign, *own;
  const Step* step;
  bool is_spent = false;    // The other optimizer had stepped on it before their own backward began.
  bool is_opposed = false;  // It points against their own backward's gradient.
};

Finding describe(const Process& process, const NeverCleared& fault, HabitOnset onset);
Finding describe(const Process& process, const DroppedBackwards& fault, HabitOnset onset);
Finding describe_occasional(const Process& process, const DroppedBackwards& fault);
Finding describe(const Process& process, const LeakedGradient& fault);

}  // namespace gradblame
