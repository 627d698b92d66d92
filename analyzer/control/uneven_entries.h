// A loop that makes one collective for each entry of a collection, as of logged metrics, is no loop over steps.
#pragma once

#include "analyzer/control/branch.h"

namespace gradblame {

// Empty if `loop`, around the runner's `call`, is not of that kind. Otherwise the condition that gave only the runner
// an entry, or the call itself if none is seen. `skipper_until` is where the other rank went its own way.
std::optional<Branch> find_uneven_entries(const Process& runner, const Collective& call, const Guard& loop,
                                          const Process& skipper, Ordinal skipper_until);

}  // namespace gradblame
