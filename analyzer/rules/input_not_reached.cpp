// autograd.grad was asked about an input that the output does not depend on.
#include "analyzer/advice/faults/input_not_reached.h"

#include <set>

#include "analyzer/graph/origins.h"
#include "analyzer/graph/paths.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// The call that failed, which may lie inside the backward of a custom Function.
Making failed_call(const Process& process, const Backward& backward) {
  Making call;
  process.trace.visit(backward.begin, backward.end, [&](Ordinal ordinal, const Event& event) {
    if (event.kind == Kind::BackwardBegin && !event.outputs.empty()) call = {ordinal, event};
  });
  return call;
}

InputNotReachedFault::Input untracked_input(const Process& process, const Making& call) {
  std::optional<InputNotReachedFault::Frozen> frozen;
  for (const Operand& input : call.op.outputs) {
    const Meaning* meaning = process.meaning(input.id);
    if (input.has(Operand::kRequiresGrad) || meaning == nullptr) continue;
    if (!frozen) frozen.emplace();
    std::ranges::copy(meaning->parameters, std::back_inserter(frozen->parameters));
    if (frozen->parameters.size() == 1) frozen->freeze = last_switch_of(process, input.id, call.ordinal);
  }
  if (frozen) return *frozen;
  return InputNotReachedFault::Untracked{};
}

// For an input that is no parameter.
InputNotReachedFault::Input unreached_tensor(const ValueGraph& graph, NodeId call, TensorId input) {
  const Paths paths(graph, {call});
  Hop best;
  bool is_read = false;
  for (NodeId id = 0; id < call; ++id) {
    for (const ValueEdge& edge : graph.inputs(id)) {
      const Hop hop{id, &edge};
      is_read = is_read || edge.tensor == input;
      if (edge.tensor == input && paths.cost(hop) != Paths::kUnreachable &&
          (best.node == kNone || paths.cost(hop) < paths.cost(best)))
        best = hop;
    }
  }
  const std::optional<Switch> tracked = last_switch_of(graph.process(), input, graph.node(call).ordinal);
  const bool was_read_untracked = best.node != kNone && !best.edge->requires_grad();
  if (was_read_untracked && tracked && tracked->ordinal > graph.node(best.node).ordinal)
    return InputNotReachedFault::TrackedTooLate{tracked->stack, graph.node(best.node).stack};
  if (const std::vector<NodeId> barriers = paths.barriers_on(paths.from(best)); !barriers.empty())
    return describe_cut(graph, barriers[0]);
  if (const NodeId maker = graph.maker_of(input); maker != kNone && !graph.inputs(maker).empty())
    return InputNotReachedFault::Derived{graph.node(maker)};
  return InputNotReachedFault::Unused{is_read};
}

std::vector<InputNotReachedFault::Input> unreached_inputs(const Job& job, const Process& process, size_t index,
                                                          const Making& call) {
  const ValueGraph graph = ValueGraph::leading_to(process, index);
  const NodeId root = graph.node_at(call.ordinal);
  if (root == kNone) return {};
  const std::vector<bool> live = graph.ancestors({root}, true);
  std::set<TensorId> reached;
  for (NodeId id = 0; id <= root; ++id) {
    for (const ValueEdge& edge : graph.inputs(id)) {
      if (live[id] && graph.carries(id, edge)) reached.insert(edge.tensor);
    }
  }
  ParameterList parameters;
  for (const Operand& input : call.op.outputs) {
    if (reached.contains(input.id)) continue;
    const Meaning* meaning = process.meaning(input.id);
    if (meaning == nullptr) return {unreached_tensor(graph, root, input.id)};
    std::ranges::copy(meaning->parameters, std::back_inserter(parameters));
  }
  const std::vector<LostGradient> lost = explain_lost_gradients(job, process, index, parameters);
  return {lost.begin(), lost.end()};
}

}  // namespace

template <>
RuleResult check<FindingKind::InputNotReached>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    if (process->backwards.empty() || process->fatal_failure() == nullptr) continue;
    const Backward& backward = process->backwards.back();
    const bool is_untracked = tells_of(backward.error, TorchError::InputWithoutGrad);
    if (!is_untracked && !tells_of(backward.error, TorchError::InputUnused)) continue;
    const Making call = failed_call(*process, backward);
    if (call.ordinal == 0) continue;
    const size_t index = process->backwards.size() - 1;
    for (const auto& input :
         is_untracked ? std::vector{untracked_input(*process, call)} : unreached_inputs(job, *process, index, call))
      result.add(*process, describe(job, *process, InputNotReachedFault{index, call.op.stack, input}));
  }
  return result;
}

}  // namespace gradblame
