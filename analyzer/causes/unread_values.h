// What can be said of a NaN that began among ops whose values a device did not have read.
#pragma once

#include "analyzer/causes/non_finite_origins.h"

namespace gradblame {

struct UnreadStretch {
  ModuleId first = 0, last = 0;  // Where it begins and ends, or twice the module around it; 0 if there is none.
  NodeId last_finite = kNone;    // The op before it, if that was read.
};

// The ops that lead to `node`, since the last one that was read and finite.
UnreadStretch unread_stretch_before(const NonFiniteOrigins& origins, NodeId node);

// The unread op that was given a NaN or Inf which the loss leaves out, and whose derivative multiplies by it on the
// way to `parameter`. Of several, the one that backward meets first. kNone if there is none.
NodeId unread_op_on_hidden_values(const NonFiniteOrigins& origins, const Backward& backward, ParameterId parameter);

}  // namespace gradblame
