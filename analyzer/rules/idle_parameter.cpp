// A note on what is true and probably intended: parameters that rest in some steps, or from some step on.
#include "analyzer/advice/faults/unused_parameter.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

constexpr size_t kMostIdleStepsExplained = 3, kMostIdleRanks = 8;

// By whether they get gradients again, and by the last backward before their first idle step.
std::map<std::pair<bool, uint32_t>, ParameterList> idle_parameters(const Process& process) {
  std::map<std::pair<bool, uint32_t>, ParameterList> groups;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    const History& history = process.parameters[id].history;
    const Answers& arrived = history.arrived;
    if (process.parameters[id].gradients == 0) continue;
    const bool has_stopped =
        arrived.has_stopped(kArrived.fewest) && history.last_awaited_in_vain == arrived.final_no.last;
    if (history.first_awaited_in_vain != kNone)
      groups[{!has_stopped, has_stopped ? arrived.final_no.first : history.first_awaited_in_vain}].push_back(id);
  }
  return groups;
}

void note_idle(const Job& job, const Process& process, RuleResult& result) {
  const MayFollow may_follow{.stop_by_step = kAnyStep, .same_parameters = true, .same_line = true};
  size_t explained = 0;
  std::optional<Finding> last;
  for (const auto& [key, parameters] : idle_parameters(process)) {
    const size_t backward = process.with_ops_like(key.second);
    if (!process.backwards[backward].completed()) continue;
    // Routed experts rest in turn, and all for the same reason.
    if (++explained > kMostIdleStepsExplained && last) {
      last->parameters = process.names(parameters);
      if (last->cause.kind == CauseKind::Branch) result.add_about_parameters(process, *last, may_follow);
      continue;
    }
    for (const LostGradient& lost : explain_lost_gradients(job, process, backward, parameters)) {
      last = describe(job, process, IdleParameter{backward, lost, process.backwards[key.second].step, !key.first});
      result.add_about_parameters(process, *last, may_follow);
    }
  }
}

}  // namespace

template <>
RuleResult check<FindingKind::IdleParameter>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  for (const auto& process : std::span(job.processes).first(std::min(job.processes.size(), kMostIdleRanks)))
    note_idle(job, *process, result);
  return result;
}

}  // namespace gradblame
