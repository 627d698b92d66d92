#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

// A checkpoint's recomputation differs from its forward.
struct CheckpointFault {
  enum class Reason : uint8_t {
    Unknown,  // PyTorch raises an error for all but the last.
    EvaluatedBetween,
    OtherShapes,
    OtherParameters,
  };

  Reason reason = Reason::Unknown;
  size_t backward = 0;
  Ordinal forward_op = 0;
  StackId checkpoint = 0;
  StackId grad_off_at = 0;        // Of the evaluation.
  ParameterList extra_reads{};    // Only the recomputation read these.
  ParameterList forward_reads{};  // Of all checkpoints.
};

Finding describe(const Job& job, const Process& process, const CheckpointFault& fault);

}  // namespace gradblame
