#include "analyzer/causes/dropped.h"

#include <algorithm>

#include "analyzer/causes/unread.h"
#include "analyzer/control/branch.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

// The first op on the way to another backward's loss whose line did not run this time. With `after`, only among the
// ops that take up what that line computed.
std::optional<Branch> first_skipped(const Process& reaching, size_t backward, const Coverage& skipper,
                                    const std::string& after = {}) {
  const ValueGraph graph = ValueGraph::leading_to(reaching, backward);
  const std::vector<bool> live = graph.ancestors(graph.losses(reaching.backwards[backward]), true);
  std::vector<bool> follows(live.size());
  for (NodeId id = 0; id < live.size(); ++id) {
    if (!live[id]) continue;
    const auto read = graph.inputs(id);
    follows[id] = after.empty() ||
                  std::any_of(read.begin(), read.end(),
                              [&](const ValueEdge& edge) { return edge.from != kNone && follows[edge.from]; }) ||
                  reaching.code.line_key(graph.node(id).stack) == after;
    if (!follows[id]) continue;
    const Call call = reaching.code.own_call(graph.node(id).stack);
    const std::set<uint32_t>* ran = skipper.lines(Coverage::key_of(reaching, call));
    if (ran == nullptr || !ran->contains(call.line)) return find_branch(reaching, call.stack, skipper);
  }
  return std::nullopt;
}

// Whether the statement picks between values, as against one that asserts or prints.
bool picks_a_value(const Code& code, StackId stack) {
  const Call call = code.own_call(stack);
  using enum Statement::Type;
  const std::vector<const Statement*> from = ControlFlow(code, call).statements_from(call.line);
  if (from.empty()) return false;
  if (!from[0]->is({If, ElseIf})) {
    const syntax::Invocation* extreme = from[0]->value.call(api::kExtremes);
    return from[0]->choice != 0 ||
           (extreme != nullptr && extreme->arguments.size() > 1 && extreme->receiver.last_name().empty());
  }
  return std::ranges::any_of(from, [&](const Statement* each) {
    return each->last <= from[0]->block_end && each->is({Assignment, Return}) && each->update.sign.empty();
  });
}

// `if loss.isnan(): loss = zero` runs every line that the other steps run, but it does ask the value itself.
StackId decision_on(const Forward& forward, NodeId value) {
  const ValueGraph& graph = forward.graph();
  std::set<NodeId> derived{value};
  std::set<StackId> tried;
  for (NodeId id = value + 1; id < forward.end(); ++id) {
    const auto read = graph.inputs(id);
    if (std::none_of(read.begin(), read.end(), [&](const ValueEdge& edge) { return derived.contains(edge.from); }))
      continue;
    derived.insert(id);
    const ValueNode& node = graph.node(id);
    if ((node.has(ops::TestsTruth) || node.barrier == Barrier::Exit) && tried.insert(node.stack).second &&
        picks_a_value(graph.process().code, node.stack))
      return node.stack;
  }
  return 0;
}

}  // namespace

void tell_dropping_condition(const Job& job, const Forward& forward, size_t backward, LostGradient& dropped) {
  const ValueGraph& graph = forward.graph();
  const Process& process = graph.process();
  const std::optional<ReachingBackward> reaching =
      find_reaching_backward(job, process, backward, dropped.parameters[0]);
  const NodeId last = graph.node_at(dropped.blamed_op);
  if (!reaching || last == kNone) return;
  const Coverage coverage(process, graph.forward_start(backward), process.backwards[backward].begin);
  const std::optional<Branch> branch =
      first_skipped(*reaching->process, reaching->backward, coverage, process.code.line_key(graph.node(last).stack));
  if (branch && branch->guard) {
    dropped.cut.story.push_back({Role::Guard, "This condition left it out of the loss", branch->site});
  } else if (const StackId decision = decision_on(forward, last); decision != 0) {
    dropped.cut.story.push_back({Role::Guard, "Its own value decides here whether it is used", process.site(decision)});
  }
}

void tell_receiver(const Forward& forward, LostGradient& dropped) {
  const NodeId last = forward.graph().node_at(dropped.blamed_op);
  if (last == kNone || !dropped.cut.story.empty()) return;
  const Process& process = forward.graph().process();
  const StackId made = process.code.location(forward.graph().node(last).stack);
  // A line that computes what it returns has taken this value apart.
  const auto returns = [&](StackId stack) {
    const auto is_on_it = [&](const ValueNode& later) {
      const StackId line = process.code.location(later.stack);
      return process.code.caller(line) == process.code.caller(stack) &&
             process.code.call(line).line == process.code.call(stack).line;
    };
    const auto later = std::span(forward.graph().nodes()).first(forward.end()).subspan(last + 1);
    return std::ranges::any_of(process.code.statements_at(stack), &Statement::returns_value) &&
           (stack == made || std::ranges::none_of(later, is_on_it));
  };
  StackId receiver = made;
  while (receiver != 0 && returns(receiver)) receiver = process.code.location(process.code.caller(receiver));
  if (receiver != made && process.code.call(made).origin == Origin::User &&
      process.code.call(receiver).origin == Origin::User)
    dropped.cut.story.push_back({Role::Carried, "It is returned to this line", process.site(receiver)});
}

std::optional<LostGradient> explain_constant_loss(const Job& job, const Process& process, size_t backward,
                                                  const std::vector<LostGradient>& groups) {
  const char* label = "This condition left the model out of the loss";
  const auto blame = [](Cause cause) {
    return LostGradient{.cut = {std::move(cause), Remedy::KeepModelInGraph}, .reaches_loss = true};
  };
  const Backward& own = process.backwards[backward];
  const Coverage coverage(process, ValueGraph::leading_to(process, backward).forward_start(backward), own.begin);
  for (const auto& reaching : job.processes) {
    const auto usual =
        std::find_if(reaching->backwards.rbegin(), reaching->backwards.rend(), [&](const Backward& each) {
          return each.reached != 0 && reaching->code.line_key(each.stack) == process.code.line_key(own.stack);
        });
    if (usual == reaching->backwards.rend()) continue;
    if (const auto branch =
            first_skipped(*reaching, static_cast<size_t>(reaching->backwards.rend() - usual - 1), coverage))
      return blame(blame_branch(*branch, CauseKind::Branch,
                                branch->guard ? label : "This line leads to the loss in other steps, and did not run"));
  }
  for (const LostGradient& group : groups) {
    if (group.cut.cause.kind == CauseKind::OutputDropped && !group.cut.story.empty() &&
        group.cut.story[0].role == Role::Guard)
      return blame({CauseKind::Branch, label, group.cut.story[0].site});
  }
  return std::nullopt;
}

}  // namespace gradblame
