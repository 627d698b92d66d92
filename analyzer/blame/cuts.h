// Says what kind of cut an op is, which line is to blame for it, and what mends it.
#pragma once

#include <string>

#include "analyzer/model/value_graph.h"

namespace gradblame {

struct Cut {
  Cause cause{};
  std::string fix{};
  std::vector<Evidence> story{};
};

Cut describe_cut(const ValueGraph& graph, NodeId node);

// The `with`, decorator or call that had switched grad mode off when `node` ran.
Cut describe_grad_off(const ValueGraph& graph, NodeId node);

}  // namespace gradblame
