// The ops that touch a parameter's .grad, which an edit of the loop must leave in their order.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct GradientUse {
  std::string_view op;
  StackId stack;
};

// Outside backward, on the gradient of any of `parameters` or on a view of it.
std::vector<GradientUse> gradient_uses(const Process& process, Ordinal first, Ordinal last,
                                       const ParameterList& parameters);

}  // namespace gradblame
