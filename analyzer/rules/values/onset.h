// When NaN or Inf first did harm on one rank. Steps that a scaler or a guard dropped did none.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct Onset {
  enum class Harm : uint8_t {
    Weights,   // A step left them not finite.
    Stuck,     // Every backward from here to the end was not finite.
    Stopped,   // The program tested a value and gave up.
    Guarded,   // It kept every later loss from its backward or its step, or left the loop.
    LossOnly,  // The gradients were finite, and were applied.
  };

  const Process* process = nullptr;
  Harm harm = Harm::Weights;
  uint64_t step = 0;
  uint32_t backward = kNone;      // The first bad one that counts; kNone if all were finite.
  const Step* spoiler = nullptr;  // The step that left `spoiled` not finite.
  ParameterList spoiled{};
  Ordinal tested = 0;  // The op whose value made the program give up.
};

std::optional<Onset> onset_of(const Process& process);

// A step whose gradients a device showed to be bad only when the weights were gone. Null if there is none.
const Step* unread_step_on_bad_gradients(const Process& process);

}  // namespace gradblame
