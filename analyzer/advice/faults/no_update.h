// An optimizer steps on a gradient that is not zero, and the parameter stays the same.
#pragma once

#include "analyzer/model/learning.h"

namespace gradblame {

struct NoUpdate {
  enum class Reason : uint8_t {
    ZeroRate,
    ZeroSchedule,
    NarrowType,  // `stack` is the cast, if one was seen.
    TooSmall,
    ZeroedGradient,  // Between backward and the step; by `stack`, if that was seen.
  };

  const TrainedParameter* parameter;
  Reason reason;
  StackId stack = 0;
  uint64_t from_step = 0;  // 0 if it never moved.
  Severity severity = Severity::Warning;
};

// GradScaler does not take gradients in float16.
struct RefusedUnscaling {
  ParameterId parameter;
  const Optimizer* optimizer;
  StackId cast_at, failed_at;
};

Finding describe(const NoUpdate& fault);
Finding describe(const Process& process, const RefusedUnscaling& fault);

// They have not moved yet, and it is too early to say that they never will.
NotJudged too_early_for_moves(const Job& job, const std::vector<std::string>& parameters, uint64_t steps_needed);

}  // namespace gradblame
