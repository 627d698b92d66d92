// Sets one cut among the others: what lies beside it, and what removing it would win back.
#pragma once

#include <string>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/graph/forward.h"

namespace gradblame {

// Equal for causes of one kind on one line.
std::string key_of(const Cause& cause);

void tell_parallel_cuts(const Forward& forward, LostGradient& group);

// Those of `lost` that the loss would reach if the group's line cut nothing.
ParameterList regained_without(const Forward& forward, const LostGradient& group, const ParameterList& lost);

}  // namespace gradblame
