// A backward entered a graph whose saved tensors an earlier backward had freed.
#include "analyzer/advice/faults/graph_freed.h"

#include "analyzer/lore/errors.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

struct Freeing {
  const Backward* backward = nullptr;
  std::vector<bool> graph{};  // The nodes that it went through.
};

Freeing find_freeing(const ValueGraph& graph, size_t failed, NodeId victim) {
  if (victim == kNone) return {};
  std::vector<bool> leads_back(graph.nodes().size());
  leads_back[victim] = true;
  for (NodeId id = victim + 1; id < leads_back.size(); ++id) {
    const auto read = graph.inputs(id);
    leads_back[id] = std::any_of(read.begin(), read.end(), [&](const ValueEdge& edge) {
      return edge.from != kNone && leads_back[edge.from] && graph.carries(id, edge);
    });
  }
  // Had two gone through it, the second would have failed; autograd.grad may stop short of it, so the last counts.
  for (size_t index = failed; index-- > 0;) {
    const Backward& earlier = graph.process().backwards[index];
    if (earlier.begin < graph.node(victim).ordinal) break;
    const NodeId loss = graph.node_at(earlier.begin);
    if ((earlier.flags & flag::kKeepsGraph) == 0 && loss != kNone && leads_back[loss])
      return {graph.process().backwards.pin(index), graph.ancestors({loss}, true)};
  }
  return {};
}

// The first op of the new graph that takes a value from the old one.
std::pair<NodeId, NodeId> find_carrier(const ValueGraph& graph, const Backward& failed, const std::vector<bool>& old) {
  const std::vector<bool> live = graph.ancestors(graph.losses(failed), true);
  for (NodeId id = 0; id < live.size(); ++id) {
    if (!live[id] || old[id]) continue;
    for (const ValueEdge& edge : graph.inputs(id)) {
      if (edge.from != kNone && old[edge.from] && graph.carries(id, edge)) return {id, edge.from};
    }
  }
  return {kNone, kNone};
}

// The op of the earlier graph that took the same value; detaching there leaves the shared part alone.
NodeId first_use_in(const ValueGraph& graph, const std::vector<bool>& old, NodeId shared) {
  for (NodeId id = shared + 1; id < old.size(); ++id) {
    const auto inputs = graph.inputs(id);
    if (old[id] &&
        std::any_of(inputs.begin(), inputs.end(), [&](const ValueEdge& edge) { return edge.from == shared; }))
      return id;
  }
  return kNone;
}

// When the carrier's line first ran. A tensor from before that was computed once, and is no state of the loop.
Ordinal first_step_start(const ValueGraph& graph, const Backward& earlier, NodeId carrier) {
  for (const ValueNode& node : graph.nodes()) {
    if (node.ordinal > earlier.begin) break;
    if (node.stack == graph.node(carrier).stack) return node.ordinal;
  }
  return 0;
}

GraphFreedFault::Reason reason_for_sharing(const ValueGraph& graph, const GraphFreedFault& fault, NodeId carrier,
                                           NodeId shared) {
  using enum GraphFreedFault::Reason;
  const Code& code = graph.process().code;
  const Backward &earlier = *fault.earlier, &failed = graph.process().backwards[fault.backward];
  const auto first_loss = graph.inputs(graph.node_at(earlier.begin));
  const bool is_same_loss = !first_loss.empty() && first_loss[0].from == shared;
  const bool goes_into_backward = fault.carrier.kind == Kind::BackwardBegin;
  if (code.line_key(earlier.stack) == code.line_key(failed.stack) && !goes_into_backward) {
    if (ops::ignores_values(fault.carrier.name, true)) return StateRefilled;
    if (is_same_loss) return LossAccumulated;
    return fault.shared.ordinal < first_step_start(graph, earlier, carrier) ? ComputedOnce : StateCarried;
  }
  if (!is_same_loss) return SharedTensor;
  const auto is_in_library = [&](StackId stack) { return code.own_call(stack).origin == Origin::Library; };
  if (is_in_library(failed.stack) && is_in_library(fault.carrier.stack) && !is_in_library(earlier.stack))
    return FrameworkRepeats;
  if (goes_into_backward) return SameLoss;
  const bool adds = fault.carrier.has(ops::Adds) && !fault.carrier.has(ops::Subtracts);
  return adds && fault.carrier.ordinal > earlier.begin ? AddedToLoss : SharedTensor;
}

GraphFreedFault examine_freed_graph(const Process& process, size_t index) {
  const Backward& failed = process.backwards[index];
  const ValueGraph graph = ValueGraph::leading_to(process, index, failed.failed_op, ValueGraph::Follows::History);
  const Freeing freeing = find_freeing(graph, index, graph.node_at(failed.failed_op));
  if (freeing.backward == nullptr) return {index};
  if (!freeing.backward->accumulates()) return {index, freeing.backward, GraphFreedFault::Reason::AutogradGrad};
  const auto [carrier, shared] = find_carrier(graph, failed, freeing.graph);
  if (carrier == kNone) return {index, freeing.backward};
  GraphFreedFault fault{
      .backward = index, .earlier = freeing.backward, .shared = graph.node(shared), .carrier = graph.node(carrier)};
  fault.reason = reason_for_sharing(graph, fault, carrier, shared);
  const bool stepped_between = std::ranges::any_of(process.steps, [&](const Step& step) {
    return step.ordinal > freeing.backward->begin && step.ordinal < failed.begin;
  });
  if (const NodeId use = first_use_in(graph, freeing.graph, shared); use != kNone && stepped_between)
    fault.first_use = graph.node(use);
  return fault;
}

}  // namespace

template <>
RuleResult check<FindingKind::GraphFreed>(const Job& job) {
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    for (size_t index = 0; index < process->backwards.size(); ++index) {
      const Backward& backward = process->backwards[index];
      if (!tells_of(backward.error, TorchError::GraphFreed)) continue;
      const auto explain = [&] { return std::vector{describe(*process, examine_freed_graph(*process, index))}; };
      result.add(*process, explanations.get(*process, likeness_of(*process, backward, {}), explain)[0]);
      break;
    }
  }
  return result;
}

}  // namespace gradblame
