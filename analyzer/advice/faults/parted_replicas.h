// Two ranks stepped the same parameter on different gradients.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct PartedReplicas {
  enum class Reason : uint8_t {
    Rewritten,       // They were the same, until a line changed them on some ranks, or differently on each.
    AddedLater,      // A line added a rank's own gradient to the average.
    BackwardLater,   // As that, by a backward.
    PartlyAveraged,  // As those, where the line was not seen. The stack is the collective's.
    ResultUnused,    // A collective summed a copy, which is not what the optimizer reads.
    AveragedOnlySometimes,
    NeverAveraged,  // Beside parameters that are split over the ranks. The stack is where it was made.
    MayBeLocal,     // As that, but nothing shows that the ranks mean the same parameter.
  };
  Reason reason;
  const Process* process;  // The one that `stack` and `id` are of.
  StackId stack;
  const Step* step = nullptr;
  ParameterId id = 0;
  std::vector<int> ranks{}, culprits{};
};

Finding describe(const PartedReplicas& fault);

}  // namespace gradblame
