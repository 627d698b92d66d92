// A cut gives zeros and not None where a compiled region or a pipeline fills them in for an unused result.
#include "analyzer/causes/other_stages.h"
#include "analyzer/rules/unused/parts.h"

namespace gradblame {

RuleResult find_zero_filled(const Job& job) {
  constexpr size_t kMostBackwardsExplained = 8;
  RuleResult result;
  std::map<std::pair<size_t, uint32_t>, ParameterList> by_backward;
  for (const TrainedParameter& each : job.learning().parameters()) {
    const uint32_t zeroed_in = each.parameter().values.zeroed_in;
    if (each.ever(kNonZero) == Seen::No && zeroed_in != kNone && each.history().steps() > 0)
      by_backward[{job.index_of(*each.process), zeroed_in}].push_back(each.id);
  }
  for (size_t count = 0; auto& [where, zero] : by_backward) {
    if (!result.is_within(++count, kMostBackwardsExplained, "zeros that stand for no gradient, in backward passes"))
      break;
    const Process& process = *job.processes[where.first];
    const uint32_t backward = where.second;
    const auto add = [&](UnusedParameter::Waiter waiter, const LostGradient& lost, const Process* culprit) {
      const UnusedParameter fault{.waiter = waiter, .backward = backward, .lost = lost, .culprit = culprit};
      result.add_about_parameters(process, describe(job, process, fault), {.same_parameters = true});
    };
    if (const std::optional<LaterCut> later = cut_in_later_stage(job, process, backward)) {
      add(UnusedParameter::Waiter::ZerosOfStage, {.cut = later->cut, .parameters = zero, .reaches_loss = true},
          later->process);
      continue;
    }
    const ValueGraph graph = ValueGraph::leading_to(process, backward);
    if (std::ranges::none_of(graph.nodes(), &ValueNode::ends_region)) continue;
    const std::vector<StackId> reads = first_reads(graph, backward);
    std::erase_if(zero, [&](ParameterId id) { return reads[id] != 0; });
    for (const LostGradient& lost : explain_lost_gradients(job, process, backward, zero)) {
      if (lost.cut.cause.kind != CauseKind::Unknown) add(UnusedParameter::Waiter::ZerosOfRegion, lost, &process);
    }
  }
  return result;
}

}  // namespace gradblame
