// The model reads a copy of a parameter that was made once, so the optimizer's steps never show in it.
#pragma once

#include "analyzer/graph/value_graph.h"

namespace gradblame {

struct StaleCopy {
  ParameterId id;
  ValueNode copy;
  size_t backward;  // One that goes through the copy after a step.
};

Finding describe(const Process& process, const StaleCopy& fault);

}  // namespace gradblame
