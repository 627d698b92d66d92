#include "analyzer/graph/regions.h"

#include "analyzer/lore/ops.h"

namespace gradblame {

StackId call_of_region(const ValueGraph& graph, NodeId node) {
  while (node + 1 < graph.nodes().size() && !graph.node(node).ends_region() && graph.node(node + 1).is_compiled())
    ++node;
  const Code& code = graph.process().code;
  // The innermost frames are the compiled function's own, which stand at no line that means anything.
  const std::vector<Call> calls = code.calls(graph.node(node).stack);
  const auto entry = std::ranges::find_if(calls, [&](const Call& call) {
    return call.is(FrameRole::Compiler) && code.location(call.stack) != code.location(calls[0].stack);
  });
  return entry != calls.end() ? entry->stack : graph.node(node).stack;
}

NodeId saver_in_region(const ValueGraph& graph, NodeId end, TensorId tensor) {
  const TensorId base = graph.base_of(tensor);
  NodeId reader = end;
  for (NodeId id = end; id-- > 0 && graph.node(id).is_compiled() && !graph.node(id).ends_region();) {
    const ValueNode& op = graph.node(id);
    if (id == graph.maker_of(base) && (ops::has(op.name, ops::SavesResult) || reader == end)) return id;
    const auto is_it = [&](const ValueEdge& edge) { return graph.base_of(edge.tensor) == base; };
    if (op.tracks_gradient && !ops::has(op.name, ops::OnlyReshapes) && !ops::has(op.name, ops::Adds) &&
        std::ranges::any_of(graph.inputs(id), is_it))
      reader = id;
  }
  return reader;
}

}  // namespace gradblame
