// Chooses the backwards that can tell why some parameters never get a gradient, in a run with several losses or tasks.
#pragma once

#include <vector>

#include "analyzer/model/process.h"

namespace gradblame {

struct BackwardsToExplain {
  std::vector<size_t> backwards{};
  bool saw_all = true;  // Every kind of forward was searched for a read of them.
};

// The first few kinds of backward after `from`, and for each parameter the first whose forward reads it.
BackwardsToExplain backwards_to_explain(const Process& process, Ordinal from, const ParameterList& unfed);

}  // namespace gradblame
