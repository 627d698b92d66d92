#include "analyzer/causes/kernels.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

// torch.tensor() also allocates and then fills without an op.
bool is_written_out(const Code& code, StackId allocation) {
  const auto allocates = [](const syntax::Invocation& call) { return ops::has(call.function, ops::OnlyAllocates); };
  return std::ranges::any_of(code.code_at(allocation).calls, allocates);
}

// Replays, and allocations that lead to the loss although no op ever wrote them.
std::vector<NodeId> unseen_kernels(const Forward& forward) {
  const ValueGraph& graph = forward.graph();
  std::map<NodeId, NodeId> unwritten;  // To the allocation, from itself and from its views.
  std::set<NodeId> found;
  for (NodeId id = forward.start(); id < forward.end(); ++id) {
    const ValueNode& node = graph.node(id);
    if (node.has(ops::ReplaysGraph)) found.insert(id);
    if (node.has(ops::OnlyAllocates) && node.function == kNone && is_written_out(graph.process().code, node.stack))
      unwritten[id] = id;
    const auto read = graph.inputs(id);
    for (const ValueEdge& edge : unwritten.empty() ? read.first(0) : read) {
      if (!unwritten.contains(edge.from) || edge.written() || !edge.floating() ||
          std::ranges::count(read, edge.tensor, &ValueEdge::tensor) >
              std::ranges::count(read, edge.from, &ValueEdge::from))
        continue;
      if (node.has(ops::OnlyReshapes)) {
        unwritten[id] = unwritten.at(edge.from);
      } else if (node.kind != Kind::Collective && node.function == kNone && forward.reaches_loss({id, &edge})) {
        found.insert(unwritten.at(edge.from));
      }
    }
  }
  return {found.begin(), found.end()};
}

// The result was allocated after the very tensor that seems dropped, or by the module that seems to read nothing.
bool takes_values_of(const Forward& forward, NodeId kernel, const LostGradient& group) {
  const ValueGraph& graph = forward.graph();
  const Process& process = graph.process();
  if (group.cut.cause.kind == CauseKind::NeverCalled) {
    const ModuleId owner = process.parameters[group.parameters[0]].module;
    const std::vector<Call> calls = process.code.calls(graph.node(kernel).stack);
    const auto innermost = std::ranges::find_if(calls, [](const Call& call) { return call.module != 0; });
    return innermost != calls.end() && innermost->module == owner;
  }
  const Event allocation = process.event_at(graph.node(kernel).ordinal);
  const NodeId model = allocation.inputs.empty() ? kNone : graph.maker_of(allocation.inputs[0].id);
  return model < forward.end() && graph.node(forward.last_use(model)).ordinal == group.blamed_op;
}

}  // namespace

void account_for_kernels(const Forward& forward, std::vector<LostGradient>& groups) {
  const auto may_be_wrong = [](const LostGradient& group) {
    return group.cut.cause.kind == CauseKind::OutputDropped || group.cut.cause.kind == CauseKind::NeverCalled;
  };
  const std::vector<NodeId> kernels =
      std::ranges::any_of(groups, may_be_wrong) ? unseen_kernels(forward) : std::vector<NodeId>();
  const ValueGraph& graph = forward.graph();
  for (LostGradient& group : groups) {
    if (kernels.empty() || !may_be_wrong(group)) continue;
    const auto own = std::ranges::find_if(kernels, [&](NodeId each) { return takes_values_of(forward, each, group); });
    const Site kernel = graph.process().site(graph.node(own != kernels.end() ? *own : kernels.back()).stack);
    if (own != kernels.end()) {
      group.cut = {{CauseKind::LeftAutograd, "A kernel that autograd does not see fills this result", kernel},
                   Remedy::WrapKernel};
    } else {
      group.cut = {
          {.label = "No op was seen to take their values to the loss"},
          Remedy::WrapKernel,
          {{Role::Read, group.blamed_op != 0 ? "They are last seen here" : "They are created here",
            group.cut.cause.site},
           {Role::Cut, "They may go on through a kernel that dispatches no op, such as the one here", kernel}}};
      group.open_question = {GapKind::Undecided, fmt::format("whether the kernel at {} reads them", kernel.brief()),
                             "run the same computation with torch ops"};
    }
    group.reaches_loss = true;
    group.may_be_used_later = false;
  }
}

}  // namespace gradblame
