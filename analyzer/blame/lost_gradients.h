// Explains why a backward gave some parameters no gradient.
#pragma once

#include <vector>

#include "analyzer/blame/cuts.h"
#include "analyzer/model/job.h"

namespace gradblame {

// Parameters that lost their gradient for one reason.
struct LostGradient {
  Cut cut{};
  ParameterList parameters{};
  Ordinal blamed_op = 0;
  bool reaches_loss = false;  // Their values do, or may after leaving autograd.
  ParameterList regained{};   // What removing the cut would give a gradient.
  std::vector<Trail> trails{};
  std::vector<std::string> remarks{};
};

std::vector<LostGradient> explain_lost_gradients(const Job& job, const Process& process, size_t backward,
                                                 const ParameterList& lost);

// The stack of the first read of the parameter in the forward of this backward; 0 if there is none.
StackId first_read(const ValueGraph& graph, size_t backward, ParameterId parameter);

}  // namespace gradblame
