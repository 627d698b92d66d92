// Finds parameters that the optimizer steps, and that the forward reads only through an old copy.
#include <set>

#include "analyzer/advice/faults/stale_copy.h"
#include "analyzer/rules/optimizers/parts.h"

namespace gradblame {
namespace {

// Those that two steps in a row were given gradients for, although no op read them in between.
std::set<ParameterId> stepped_unread(const Process& process, const Step& first, const Step& second) {
  std::set<ParameterId> unread;
  const auto after =
      std::ranges::partition_point(process.backwards, [&](const Backward& each) { return each.begin < first.ordinal; });
  for (auto each = after; each != process.backwards.end() && each->begin < second.ordinal; ++each)
    unread.insert(process.list(each->reached).begin(), process.list(each->reached).end());
  const std::set<ParameterId> stepped(process.list(first.with_gradient).begin(),
                                      process.list(first.with_gradient).end());
  std::erase_if(unread, [&](ParameterId id) { return !stepped.contains(id) || process.parameters[id].is_sharded; });
  process.trace.visit(first.ordinal, unread.empty() ? 0 : second.ordinal, [&](Ordinal, const Event& event) {
    if ((event.kind != Kind::Op && event.kind != Kind::Function) || event.has(flag::kGradOff)) return;
    for (const Operand& input : event.inputs) {
      const bool may_be_one = input.has(Operand::kLasting) && !input.has(Operand::kGradient) && !unread.empty();
      const Meaning* meaning = may_be_one ? process.meaning(input.id) : nullptr;
      if (meaning != nullptr && meaning->parameters.size() == 1) unread.erase(meaning->parameters[0]);
    }
  });
  return unread;
}

// A view shows what the optimizer writes, so the first op that makes new memory is the one.
std::map<ParameterId, NodeId> copies_before(const ValueGraph& graph, const Backward& backward, Ordinal step,
                                            const std::set<ParameterId>& wanted) {
  const std::vector<bool> live = graph.ancestors(graph.losses(backward), true);
  std::map<NodeId, ParameterId> views;
  std::map<ParameterId, NodeId> copies;
  for (NodeId id = 0; id < graph.first_node_from(step); ++id) {
    for (const ValueEdge& edge : live[id] ? graph.inputs(id) : std::span<const ValueEdge>()) {
      const ParameterId read = views.contains(edge.from) ? views.at(edge.from) : edge.parameter;
      if (!wanted.contains(read)) continue;
      const Event op = graph.process().event_at(graph.node(id).ordinal);
      if (op.outputs.empty()) continue;
      if (op.outputs[0].has(Operand::kAlias)) {
        views[id] = read;
      } else {
        copies.try_emplace(read, id);
      }
    }
  }
  return copies;
}

void check_optimizer(const Process& process, uint32_t optimizer, RuleResult& result) {
  std::vector<const Step*> steps;
  for (auto step = process.steps.begin(); step != process.steps.end() && steps.size() < 2; ++step) {
    if (step->optimizer == optimizer) steps.push_back(step.pin());
  }
  const std::set<ParameterId> unread =
      steps.size() == 2 ? stepped_unread(process, *steps[0], *steps[1]) : std::set<ParameterId>();
  if (unread.empty()) return;
  size_t index = 0;
  while (process.backwards[index].begin < steps[0]->ordinal ||
         !has_parameter(process.list(process.backwards[index].reached), *unread.begin()))
    ++index;
  // The step has overwritten what that backward needed, which inplace-modification tells.
  if (std::ranges::count(process.stale_reads, index, &StaleRead::backward) > 0) return;
  const ValueGraph graph = ValueGraph::leading_to(process, index);
  const Backward& first =
      process.backwards[std::min<size_t>(process.parameters[*unread.begin()].first_gradient, index)];
  // Both backwards must go through the same copy. Forwards that are run ahead of their steps each have their own.
  const auto earlier = copies_before(graph, first, steps[0]->ordinal, unread);
  for (const auto& [id, copy] : copies_before(graph, process.backwards[index], steps[0]->ordinal, unread)) {
    if (!earlier.contains(id) || earlier.at(id) != copy) continue;
    const Finding finding = describe(process, StaleCopy{id, graph.node(copy), index});
    result.add_about_parameters(process, finding, {.stop_by_step = kAnyStep});
  }
}

}  // namespace

RuleResult find_stale_copies(const Job&, const Process& process) {
  RuleResult result;
  constexpr size_t kMostOptimizers = 8;
  size_t checked = 0;
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.steps > 1 && result.is_within(++checked, kMostOptimizers, "stale copies, for optimizers"))
      check_optimizer(process, number, result);
  }
  return result;
}

}  // namespace gradblame
