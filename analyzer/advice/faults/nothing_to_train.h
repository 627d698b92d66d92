#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// DDP refused a module without trainable parameters.
struct NothingToTrainFault {
  const Wrap& wrap;
  StackId frozen_at = 0;  // Of the last parameter to be frozen, if it has any.
};

Finding describe(const Process& process, const NothingToTrainFault& fault);

}  // namespace gradblame
