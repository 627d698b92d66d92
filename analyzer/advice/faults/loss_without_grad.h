#pragma once

#include "analyzer/causes/lost_gradients.h"

namespace gradblame {

// Backward was called on a tensor whose graph reaches no parameter.
struct LossWithoutGradFault {
  enum class Reason : uint8_t { CutOff, Frozen, ConstantLoss, LeftOut, NoParameterSeen };

  size_t backward = 0;
  Reason reason = Reason::NoParameterSeen;
  LostGradient blamed{};
  std::vector<LostGradient> others{};  // Lost for the same kind of reason, on other lines.
};

Finding describe(const Job& job, const Process& process, const LossWithoutGradFault& fault);

}  // namespace gradblame
