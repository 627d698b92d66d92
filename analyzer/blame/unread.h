// Explains parameters that no op read: a branch left them out, or nothing ever calls their module.
#pragma once

#include "analyzer/blame/forward.h"
#include "analyzer/blame/lost_gradients.h"

namespace gradblame {

std::vector<LostGradient> explain_unread(const Job& job, const Forward& forward, size_t backward,
                                         const ParameterList& unread);

// The condition that kept this backward's loss from the ops that another backward's loss came from.
std::optional<LostGradient> explain_constant_loss(const Job& job, const Process& process, size_t backward);

}  // namespace gradblame
