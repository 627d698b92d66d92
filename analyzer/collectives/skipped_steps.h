// A rank that dropped a step raises nothing, and is one step ahead from then on. These find where that began.
#pragma once

#include <optional>

#include "analyzer/collectives/alignment.h"
#include "analyzer/control/branch.h"
#include "analyzer/control/route.h"

namespace gradblame {

struct Skip {
  Branch branch;
  uint64_t number;  // Of the first call that paired different steps.
};

// From the lane's call before `number` until `call`, or until the trace ends if that is null.
Stretch stretch_to(const Lane& lane, uint64_t number, const Collective* call);

// Looks before call number `end`.
std::optional<Skip> find_earlier_skip(const Lane& runner, const Lane& skipper, uint64_t end);

// An armed backward that reached no parameter: a rank put a constant in the place of its loss.
std::optional<Skip> find_empty_backward(const Lane& runner, const Lane& skipper);

}  // namespace gradblame
