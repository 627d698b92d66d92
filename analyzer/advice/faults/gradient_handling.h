// The loop applies other gradients than it means to.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

struct NeverCleared {
  ParameterList parameters;
  const Step *previous, *step;  // `step` is the first to apply what `previous` had applied already.
  size_t backward;              // The first between them.
  bool begins_late;
};

struct LeakedGradient {
  ParameterList parameters;
  const Backward *foreign, *own;
  const Step* step;
};

Finding describe(const Process& process, const NeverCleared& fault);
Finding describe(const Process& process, const LeakedGradient& fault);

}  // namespace gradblame
