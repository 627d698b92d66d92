// A parameter's gradient arrives, and is exactly zero.
#pragma once

#include "analyzer/causes/zeros.h"
#include "analyzer/model/learning.h"

namespace gradblame {

struct ZeroGradient {
  const TrainedParameter* parameter;
  ZeroCause cause;
  uint64_t from_step = 0;  // 0 if it never was anything else.
  Severity severity = Severity::Warning;
};

Finding describe(const ZeroGradient& fault);

}  // namespace gradblame
