// Notes on what is true and probably intended: parameters that rest in some steps, or from some step on, and a
// find_unused_parameters that finds nothing.
#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostExplainedSteps = 3;

struct Idleness {
  uint64_t steps = 0;
  size_t backward = 0;      // The last one before its first idle step.
  uint64_t since_step = 0;  // It has been idle from this step to the end, or 0.
  size_t since_backward = 0;
};

// A parameter is idle in a step of its optimizer if no backward reached it since the step before.
std::map<ParameterId, Idleness> idle_parameters(const Process& process) {
  std::map<ParameterId, Idleness> idle;
  std::vector<size_t> fed_before(process.parameters.size());  // One past the last backward that reached it.
  std::map<uint32_t, size_t> backwards_at_last_step;
  size_t next = 0;
  for (const Step& step : process.steps) {
    for (; next < process.backwards.size() && process.backwards[next].begin < step.ordinal; ++next) {
      for (const ParameterId id : process.list(process.backwards[next].reached)) fed_before[id] = next + 1;
    }
    const size_t first = std::exchange(backwards_at_last_step[step.optimizer], next);
    if (first == next) continue;
    for (const ParameterId id : process.list(step.trainable)) {
      if (fed_before[id] > first || process.parameters[id].gradients == 0) continue;
      Idleness& idleness = idle[id];
      if (idleness.steps++ == 0) idleness.backward = next - 1;
      if (idleness.since_step != 0 || process.parameters[id].last_gradient >= next) continue;
      idleness.since_step = step.step;
      idleness.since_backward = next - 1;
    }
  }
  return idle;
}

// An expert that happens to rest in the last few steps has not stopped.
bool has_stopped(const Process& process, const Idleness& idleness) {
  return idleness.since_step != 0 && idleness.steps == process.step_count - idleness.since_step + 1 &&
         idleness.steps >= 2;
}

void note_idle(const Job& job, const Process& process, RuleResult& result) {
  const auto idle = idle_parameters(process);
  std::map<std::pair<bool, size_t>, ParameterList> by_backward;
  for (const auto& [id, idleness] : idle) {
    const bool stopped = has_stopped(process, idleness);
    by_backward[{!stopped, stopped ? idleness.since_backward : idleness.backward}].push_back(id);
  }
  const bool finds_unused = std::any_of(process.reductions.begin(), process.reductions.end(),
                                        [](const Reduction& each) { return (each.flags & flag::kFindUnused) != 0; });
  size_t explained = 0;
  std::optional<Finding> last;
  for (const auto& [key, parameters] : by_backward) {
    const bool resumes = key.first;
    const size_t backward = process.with_ops_like(key.second);
    if (!process.backwards[backward].completed()) continue;
    if (++explained > kMostExplainedSteps && last) {
      last->parameters = process.names(parameters);
      if (last->cause.kind == CauseKind::Branch)
        result.add_about_parameters(process, *last, {.stop_by_step = kAnyStep, .same_parameters = true});
      continue;
    }
    for (const LostGradient& lost : explain_lost_gradients(job, process, backward, parameters)) {
      last = finding_from(job, process, backward, FindingKind::IdleParameter, lost);
      last->severity = Severity::Note;
      last->step = process.backwards[key.second].step;
      last->message = resumes ? "got no gradient in some steps"
                              : fmt::format("got no gradient from step {} on", idle.at(lost.parameters[0]).since_step);
      last->remarks = lost.remarks;
      if (finds_unused)
        last->remarks.emplace_back(say(process, "This is why find_unused_parameters{on} is needed here."));
      for (const std::string& fix : mends(process, lost)) last->fixes.push_back("if this is not intended, " + fix);
      result.add_about_parameters(process, *last, {.stop_by_step = kAnyStep, .same_parameters = true});
    }
  }
}

}  // namespace

template <>
RuleResult check<FindingKind::IdleParameter>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  constexpr size_t kMostRanks = 8;
  for (size_t index = 0; index < std::min(job.processes.size(), kMostRanks); ++index)
    note_idle(job, *job.processes[index], result);
  return result;
}

}  // namespace gradblame
