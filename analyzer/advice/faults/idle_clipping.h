// A call that is meant to clip the step's gradients, and does not.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct IdleClipping {
  enum class Reason : uint8_t { BeforeBackward, AfterStep, StillScaled, PerShard };
  Reason reason;
  StackId stack;
};

Finding describe(const Process& process, const IdleClipping& fault);

}  // namespace gradblame
