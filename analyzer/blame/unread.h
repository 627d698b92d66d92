// Explains parameters that no op read: a branch left them out, or nothing ever calls their module.
#pragma once

#include "analyzer/blame/lost_gradients.h"

namespace gradblame {

std::vector<LostGradient> explain_unread(const Job& job, const ValueGraph& graph, size_t backward,
                                         const ParameterList& unread);

}  // namespace gradblame
