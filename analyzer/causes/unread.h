// Explains parameters that no op read: a branch left them out, or nothing ever calls their module.
#pragma once

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/graph/forward.h"

namespace gradblame {

// A backward, on any rank, that did reach a parameter.
struct ReachingBackward {
  const Process* process;
  size_t backward;
  ParameterId parameter;
};

std::optional<ReachingBackward> find_reaching_backward(const Job& job, const Process& own, size_t backward,
                                                       ParameterId id);

std::vector<LostGradient> explain_unread(const Job& job, const Forward& forward, size_t backward,
                                         const ParameterList& unread);

}  // namespace gradblame
