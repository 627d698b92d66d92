#include "analyzer/rules/values/zero_filled.h"

#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/causes/other_stages.h"
#include "analyzer/rules/values/over_ranks.h"

namespace gradblame {
namespace {

constexpr size_t kMostBackwardsExplained = 8;

void report(const Job& job, const Process& process, size_t backward, const LostGradient& lost, const Process& culprit,
            RuleResult& result) {
  Finding finding = finding_from(job, process, backward, FindingKind::UnusedParameter, lost);
  finding.severity = Severity::Warning;
  finding.step = 0;
  finding.message = fmt::format("got only zeros for a gradient in {}", counted(process.step_count, "step"));
  finding.context = &culprit == &process
                        ? "Compiled code fills in zeros where eager code would give None, and nothing is raised."
                        : fmt::format("Their stage's results go to rank {}, which sends back zeros.", culprit.rank);
  finding.cause.ranks = {culprit.rank};
  advise_optimizer(job, process, lost, finding);
  result.add_about_parameters(process, std::move(finding), {.same_parameters = true});
}

}  // namespace

RuleResult find_zero_filled(const Job& job) {
  RuleResult result;
  std::map<std::pair<size_t, uint32_t>, ParameterList> by_backward;
  for (const ValuesOverRanks& each : values_over_ranks(job)) {
    const ParameterValues& values = each.parameter().values;
    if (!each.was_non_zero && values.last_zero != kNone && values.steps > 0)
      by_backward[{job.index_of(*each.process), values.last_zero}].push_back(each.id);
  }
  for (size_t count = 0; auto& [where, zero] : by_backward) {
    if (!result.is_within(++count, kMostBackwardsExplained, "zeros that stand for no gradient, in backwards")) break;
    const Process& process = *job.processes[where.first];
    const uint32_t backward = where.second;
    if (const std::optional<LaterCut> later = cut_in_later_stage(job, process, backward)) {
      report(job, process, backward, {.cut = later->cut, .parameters = zero, .reaches_loss = true}, *later->process,
             result);
      continue;
    }
    const ValueGraph graph = ValueGraph::leading_to(process, backward);
    if (std::ranges::none_of(graph.nodes(), &ValueNode::ends_region)) continue;
    const std::vector<StackId> reads = first_reads(graph, backward);
    std::erase_if(zero, [&](ParameterId id) { return reads[id] != 0; });
    for (const LostGradient& lost : explain_lost_gradients(job, process, backward, zero)) {
      if (lost.cut.cause.kind != CauseKind::Unknown) report(job, process, backward, lost, process, result);
    }
  }
  return result;
}

}  // namespace gradblame
