// Chooses the backwards that can tell why some parameters never get a gradient, in a run with several losses or tasks.
#pragma once

#include <vector>

#include "analyzer/model/process.h"

namespace gradblame {

struct TellingBackwards {
  std::vector<size_t> backwards{};
  bool saw_all = true;  // Every kind of forward was searched for a read of them.
};

// The first few kinds of backward after `from`, and for each parameter the first whose forward reads it.
TellingBackwards telling_backwards(const Process& process, Ordinal from, const ParameterList& unfed);

}  // namespace gradblame
