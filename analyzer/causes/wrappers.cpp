#include "analyzer/causes/wrappers.h"

#include <algorithm>

#include "analyzer/lore/ops.h"
#include "analyzer/model/names.h"

namespace gradblame {

const Wrap* wrap_of(const Process& process, uint32_t reducer) {
  const auto found = std::find_if(process.wraps.begin(), process.wraps.end(),
                                  [&](const Wrap& wrap) { return wrap.reducer == reducer; });
  return found == process.wraps.end() ? nullptr : &*found;
}

StackId call_into(const Process& process, StackId stack, ModuleId module) {
  module = unwrapped(process, module);
  StackId entry = 0;
  for (const Call& call : process.code.calls(stack)) {
    ModuleId ancestor = call.module;
    while (ancestor != 0 && ancestor != module) ancestor = process.module(ancestor).parent;
    if (ancestor != 0) entry = process.code.caller(call.stack);
  }
  return entry;
}

NodeId hidden_output(const ValueGraph& graph, const std::vector<NodeId>& losses, ModuleId wrapper,
                     const std::set<TensorId>& returned) {
  const Code& code = graph.process().code;
  std::vector<bool> open(graph.nodes().size());
  for (const NodeId loss : losses) open[loss] = true;
  for (auto id = static_cast<NodeId>(open.size()); id-- > 0;) {
    if (!open[id]) continue;
    if (graph.node(id).kind != Kind::BackwardBegin && code.has_module(graph.node(id).stack, wrapper)) return id;
    for (const ValueEdge& edge : graph.inputs(id)) {
      const bool through_sink = edge.from != kNone && graph.node(edge.from).function != kNone &&
                                graph.node(graph.node(edge.from).function).has(ops::DdpSink);
      if (edge.from != kNone && graph.carries(id, edge) && !returned.contains(edge.tensor) && !through_sink)
        open[edge.from] = true;
    }
  }
  return kNone;
}

}  // namespace gradblame
