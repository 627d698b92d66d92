// autograd.grad was asked about an input that the output does not depend on.
#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/graph/origins.h"
#include "analyzer/graph/paths.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"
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

Finding about_call(const Process& process, const Backward& backward, const Making& call, const char* what) {
  const Site site = process.site(call.op.stack);
  return {.kind = FindingKind::InputNotReached,
          .message = fmt::format("the call at {} asks for the gradient of a tensor that {}", site.brief(), what),
          .context = "PyTorch stopped there.",
          .step = backward.step,
          .cause = {.label = "This is the call", .site = site},
          .focus = {.backward = static_cast<size_t>(&backward - process.backwards.data())}};
}

Finding explain_untracked_input(const Process& process, const Backward& backward, const Making& call) {
  Finding finding = about_call(process, backward, call, "does not require grad");
  finding.cause.kind = CauseKind::RequiresGradOff;
  finding.fixes = {"call requires_grad_() on the input before the forward"};
  for (const Operand& input : call.op.outputs) {
    const Meaning* meaning = process.meaning(input.id);
    if (input.has(Operand::kRequiresGrad) || meaning == nullptr) continue;
    std::ranges::copy(process.names(meaning->parameters), std::back_inserter(finding.parameters));
    const std::optional<Switch> freeze =
        finding.parameters.size() == 1 ? last_switch_of(process, input.id, call.ordinal) : std::nullopt;
    if (freeze) finding.story = {{Role::Frozen, "Some are frozen here", process.site(freeze->stack)}};
    finding.cause.label = "This asks about frozen parameters too";
    finding.fixes = {"pass it only the parameters that require grad"};
  }
  return finding;
}

// For an input that is no parameter.
void explain_unreached(const ValueGraph& graph, NodeId call, TensorId input, Finding& finding) {
  const Process& process = graph.process();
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
  const std::optional<Switch> thaw = last_switch_of(process, input, graph.node(call).ordinal);
  const std::vector<NodeId> barriers = paths.barriers_on(paths.from(best));
  const NodeId maker = graph.maker_of(input);
  if (best.node != kNone && !best.edge->requires_grad() && thaw && thaw->ordinal > graph.node(best.node).ordinal) {
    finding.cause = {CauseKind::MadeLeaf, "It is made to require grad here, after the output was computed from it",
                     process.site(thaw->stack)};
    finding.fixes = {
        fmt::format("do this before the forward at {}", process.site(graph.node(best.node).stack).brief())};
  } else if (!barriers.empty()) {
    const LostGradient lost{.cut = describe_cut(graph, barriers[0]), .reaches_loss = true};
    std::tie(finding.cause, finding.story, finding.fixes) =
        std::tuple(lost.cut.cause, lost.cut.story, mends(process, lost));
  } else if (maker != kNone && !graph.inputs(maker).empty()) {
    finding.cause = {
        CauseKind::FreshTensor,
        fmt::format("`{}` makes a new tensor here, and the output was not computed from that", graph.node(maker).name),
        process.site(graph.node(maker).stack)};
    finding.fixes = {"ask about the tensor that went into the forward, and slice or cast the gradient instead",
                     "or make this tensor first, and compute the output from it"};
  } else {
    finding.cause.kind = is_read ? CauseKind::OutputDropped : CauseKind::NeverCalled;
    finding.fixes = {"compute the output from this input",
                     say(process, "if it rightly plays no part, pass allow_unused{on}")};
  }
}

std::vector<Finding> explain_unused_inputs(const Job& job, const Process& process, size_t index, const Making& call) {
  const Backward& backward = process.backwards[index];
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
  const Finding plain = about_call(process, backward, call, "the output does not depend on");
  ParameterList parameters;
  for (const Operand& input : call.op.outputs) {
    if (reached.contains(input.id)) continue;
    if (const Meaning* meaning = process.meaning(input.id)) {
      std::ranges::copy(meaning->parameters, std::back_inserter(parameters));
      continue;
    }
    Finding finding = plain;
    explain_unreached(graph, root, input.id, finding);
    return {finding};
  }
  std::vector<Finding> found;
  for (const LostGradient& lost : explain_lost_gradients(job, process, index, parameters)) {
    Finding& finding = found.emplace_back(finding_from(job, process, index, FindingKind::InputNotReached, lost));
    finding.message = fmt::format("the call at {} asks for the gradient of {}, which the output does not depend on",
                                  plain.cause.site.brief(), subject_of(job, finding.parameters));
    finding.context = plain.context;
    finding.fixes = mends(process, lost);
    finding.fixes.push_back(
        say(process, "if they rightly play no part, leave them out of the call, or pass allow_unused{on}"));
  }
  return found;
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
    for (Finding& finding : is_untracked ? std::vector{explain_untracked_input(*process, backward, call)}
                                         : explain_unused_inputs(job, *process, process->backwards.size() - 1, call))
      result.add(*process, std::move(finding));
  }
  return result;
}

}  // namespace gradblame
