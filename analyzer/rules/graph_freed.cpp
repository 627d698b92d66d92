// A backward entered a graph whose saved tensors an earlier backward had freed.
#include <fmt/core.h>

#include <algorithm>

#include "analyzer/lore/errors.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"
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
      return {&earlier, graph.ancestors({loss}, true)};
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
NodeId earlier_taker(const ValueGraph& graph, const std::vector<bool>& old, NodeId shared) {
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

Finding explain(const Process& process, size_t index) {
  const Backward& failed = process.backwards[index];
  const ValueGraph graph = ValueGraph::leading_to(process, index, failed.failed_op, ValueGraph::Follows::History);
  const Freeing freeing = find_freeing(graph, index, graph.node_at(failed.failed_op));
  const Site saved = process.site_of(failed.failed_op);
  Finding finding{.kind = FindingKind::GraphFreed,
                  .message = fmt::format("the backward at {} went into a graph that an earlier backward had freed",
                                         process.site(failed.stack).brief()),
                  .context = "PyTorch stopped with \"Trying to backward through the graph a second time\".",
                  .parameters = process.names(process.list(failed.behind_failure)),
                  .step = failed.step,
                  .cause = {.label = "The earlier backward lies outside what was recorded"},
                  .victim = saved,
                  .story = {{Role::Saved, "What is missing was saved here", saved}},
                  .fixes = {"compute the shared part anew for each backward, or detach it"},
                  .focus = {.backward = index, .victim = failed.failed_op}};
  if (freeing.backward == nullptr) return finding;
  const Site earlier = process.site(freeing.backward->stack);
  finding.cause = {CauseKind::EarlierBackward, "This backward freed it", earlier};
  finding.focus.cause = freeing.backward->begin;
  if (!freeing.backward->accumulates()) {
    finding.cause.label = "This call of autograd.grad freed it";
    finding.fixes = {
        say(process, "if the loss depends on these gradients, as a penalty does, give this call create_graph{on}"),
        say(process, "if not, give it retain_graph{on}")};
    return finding;
  }
  const auto [carrier, shared] = find_carrier(graph, failed, freeing.graph);
  if (carrier == kNone) return finding;
  const Site carried = process.site(graph.node(carrier).stack), made = process.site(graph.node(shared).stack);
  if (process.code.line_key(freeing.backward->stack) == process.code.line_key(failed.stack) &&
      graph.node(carrier).kind != Kind::BackwardBegin) {
    finding.cause = {CauseKind::EarlierBackward, "This takes in a tensor from an earlier step, with that step's graph",
                     carried};
    finding.focus.cause = graph.node(carrier).ordinal;
    finding.story = {{Role::Made, "The tensor was made here", made},
                     {Role::Freed, "and its graph was freed when this ran before", earlier}};
    // An op that ran before the earlier backward only keeps the tensor; which op brings it back cannot be singled out.
    if (graph.node(carrier).ordinal < freeing.backward->begin) {
      finding.cause = {CauseKind::EarlierBackward, "This backward freed it, in an earlier step", earlier};
      finding.focus.cause = freeing.backward->begin;
      finding.story = {{Role::Carried, "This result of that step is kept with its graph, and used again", carried}};
    }
    finding.remarks = {
        say(process,
            "retain_graph{on} is no fix: the graph would grow with every step, and meet weights that have changed.")};
    finding.fixes = {"detach the tensor before it is carried over, as in `state = state.detach()`",
                     "if it is computed from parameters that must learn through it, compute it anew in each step"};
    const auto roots = graph.inputs(graph.node_at(freeing.backward->begin));
    if (const std::string_view op = graph.node(carrier).name; ops::ignores_values(op, true)) {
      finding.fixes = {
          fmt::format("`{}` resets the values and keeps the history: detach the tensor too, or make a new one", op)};
    } else if (!roots.empty() && roots[0].from == shared) {
      finding.fixes = {"call backward on this step's loss alone, and keep a running total with loss.item()"};
    } else if (graph.node(shared).ordinal < first_step_start(graph, *freeing.backward, carrier)) {
      finding.fixes = {fmt::format("if what made it must learn, repeat {} in each step", made.brief()),
                       say(process, "if not, compute it under {no_grad}, or .detach() it")};
    }
    return finding;
  }
  const auto first_loss = graph.inputs(graph.node_at(freeing.backward->begin));
  const bool is_same_loss = !first_loss.empty() && first_loss[0].from == shared;
  const auto is_librarys = [&](StackId stack) {
    return process.code.call(process.code.location(stack)).origin == Origin::Library;
  };
  if (is_same_loss && is_librarys(failed.stack) && is_librarys(graph.node(carrier).stack) &&
      !is_librarys(freeing.backward->stack)) {
    finding.story = {
        {Role::Backward, "The framework then calls backward on the same loss", process.site(failed.stack)}};
    finding.fixes = {"remove this call, and leave backward to the framework"};
    if (process.code.has_file(failed.stack, "lightning"))
      finding.fixes.emplace_back(
          "or set self.automatic_optimization = False, and call self.manual_backward and the optimizer yourself");
    return finding;
  }
  if (is_same_loss && graph.node(carrier).kind == Kind::BackwardBegin) {
    finding.story = {{Role::Made, "Both are called on the loss that is made here", made}};
    finding.fixes = {
        "call backward once for each loss, and compute the loss anew before the next",
        say(process, "if the second is meant to add the same gradients again, give the first retain_graph{on}")};
    return finding;
  }
  if (is_same_loss && graph.node(carrier).name.starts_with("add") &&
      graph.node(carrier).ordinal > freeing.backward->begin) {
    finding.cause = {CauseKind::EarlierBackward, "This adds to a loss that has had its backward already", carried};
    finding.focus.cause = graph.node(carrier).ordinal;
    finding.story = {{Role::Freed, "That backward was this one", earlier}};
    finding.fixes = {"start the sum anew for the second backward",
                     "or, if one total is meant, drop the first backward"};
    return finding;
  }
  finding.story = {{Role::Made, "Both losses depend on the tensor that is made here", made}};
  finding.fixes = {say(process,
                       "if both losses are meant to train it, add them and call backward once, or give the first "
                       "backward retain_graph{on}")};
  const bool stepped_between = std::any_of(process.steps.begin(), process.steps.end(), [&](const Step& step) {
    return step.ordinal > freeing.backward->begin && step.ordinal < failed.begin;
  });
  if (const NodeId taker = earlier_taker(graph, freeing.graph, shared); taker != kNone && stepped_between) {
    const Site taken = process.site(graph.node(taker).stack);
    finding.story.push_back({Role::Carried, "The first loss takes it in here", taken});
    finding.fixes.insert(
        finding.fixes.begin(),
        fmt::format(
            "if the first loss is not meant to train what made it (a critic's loss, say), pass it as .detach() at {}",
            taken.brief()));
  }
  return finding;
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
      result.add(*process, explanations.get(likeness_of(*process, backward, {}),
                                            [&] { return std::vector{explain(*process, index)}; })[0]);
      break;
    }
  }
  return result;
}

}  // namespace gradblame
