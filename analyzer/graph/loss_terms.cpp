#include "analyzer/graph/loss_terms.h"

#include <algorithm>
#include <set>

#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {

std::vector<bool> computed_from_parameters(const ValueGraph& graph) {
  std::vector<bool> computed(graph.nodes().size());
  for (NodeId id = 0; id < computed.size(); ++id) {
    computed[id] = std::ranges::any_of(graph.inputs(id), [&](const ValueEdge& edge) {
      return (edge.parameter != kNone && edge.requires_grad()) || (edge.from != kNone && computed[edge.from]);
    });
  }
  return computed;
}

std::vector<Addition> additions_of(const ValueGraph& graph, NodeId backward) {
  const std::vector<bool> computed = computed_from_parameters(graph);
  std::vector<Addition> found;
  std::set<NodeId> seen;
  for (std::vector<Addition> open{{backward}}; !open.empty();) {
    const auto [id, was_reduced] = open.back();
    open.pop_back();
    const ValueNode& node = graph.node(id);
    const auto read = graph.inputs(id);
    const auto varies = [&](const ValueEdge& edge) {
      return edge.requires_grad() || (edge.from != kNone && computed[edge.from]);
    };
    const bool stacks = node.has(ops::Stacks), adds = node.has(ops::Adds) || stacks, reduces = node.has(ops::SumsUp);
    const bool scales = node.has(ops::Scales) && std::ranges::count_if(read, varies) == 1 &&
                        (!node.has(ops::Quotient) || read[0].requires_grad());
    const bool passes_on = node.kind == Kind::BackwardBegin || node.has(ops::OnlyReshapes) || node.has(ops::Clones);
    if (!seen.insert(id).second || !(adds || reduces || scales || passes_on)) continue;
    if (adds) found.push_back({id, was_reduced && !stacks});
    for (const ValueEdge& edge : read) {
      if (edge.from != kNone && graph.carries(id, edge))
        open.push_back({edge.from, (was_reduced || reduces) && !stacks});
    }
  }
  return found;
}

}  // namespace gradblame
