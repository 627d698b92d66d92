// A parameter got no gradient, although something waited for one.
#pragma once

#include "analyzer/causes/lost_gradients.h"

namespace gradblame {

struct UnusedParameter {
  enum class Waiter : uint8_t {
    Reducer,      // `reduction` never finished; `failure` is the next exception, if any.
    StaticGraph,  // `reduction` is the first, and `changed_in` the backward that reached them.
    FlatParameter,
    Optimizer,
    ZerosOfRegion,  // Compiled code fills in zeros for None,
    ZerosOfStage,   // and so does the later stage of a pipeline on `culprit`.
  };

  Waiter waiter;
  size_t backward;  // The one that `lost` explains.
  LostGradient lost;
  const Reduction* reduction = nullptr;
  const Failure* failure = nullptr;
  const Backward* changed_in = nullptr;
  const Process* culprit = nullptr;
  uint64_t from_step = 0;  // Of an optimizer's, if they had gradients before.
  bool was_searched_in_part = false;
};

// The same as a note: it rests in some steps, or from `from_step` on while others learn.
struct IdleParameter {
  size_t backward;
  LostGradient lost;
  uint64_t first_step;
  bool has_stopped;
};

Finding describe(const Job& job, const Process& process, const UnusedParameter& fault);
Finding describe(const Job& job, const Process& process, const IdleParameter& fault);

}  // namespace gradblame
