// A line that is meant to clip the step's gradients, and does not.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct WrongClip {
  enum class Reason : uint8_t {
    BeforeBackward,
    AfterStep,
    AfterStepInVain,
    StillScaled,
    Lengthens,
    LengthensAlways,
    PerShard
  };
  Reason reason;
  StackId stack;
  double factor = 1;                 // In one step.
  const Process* process = nullptr;  // Only for PerShard.
  double others_factor = 1;          // Only for PerShard: that of another rank.
  uint64_t late_step = 0;            // In which the line first ran, if earlier steps did without it.
};

Finding describe(const Process& process, const WrongClip& fault);

}  // namespace gradblame
