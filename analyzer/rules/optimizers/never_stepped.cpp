// An optimizer holds parameters that get gradients, and never steps.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/model/ending.h"
#include "analyzer/rules/optimizers/parts.h"
#include "analyzer/rules/optimizers/unapplied.h"
#include "analyzer/rules/values/onset.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr uint64_t kUsualSkippedSteps = 2;  // GradScaler skips a few while it looks for its scale.
constexpr uint64_t kFewestBackwards = 2;    // One backward beside an optimizer is a look at the gradients.

// In how many backwards that went through, for the parameters that nothing moved.
std::vector<uint64_t> wasted_gradients(const Process& process) {
  std::map<ListId, uint64_t> times;
  for (const Backward& backward : process.backwards)
    times[backward.reached] += backward.completed() && backward.accumulates() ? 1 : 0;
  std::vector<uint64_t> wasted(process.parameters.size());
  for (const auto& [list, count] : times) {
    for (const ParameterId id : process.list(list)) wasted[id] += process.parameters[id].updated ? 0 : count;
  }
  for (const auto& [number, optimizer] : process.optimizers) {
    for (const ParameterId id : process.list(optimizer.steps > 0 ? optimizer.held : 0)) wasted[id] = 0;
  }
  return wasted;
}

// In a run that was cut off, gradients may still be adding up, or the optimizer may belong to a later stage.
bool would_have_stepped_by_now(const Process& process, const Parameter& parameter) {
  if (ending_of(process) == Ending::Finished && process.ended_by == EndedBy::Itself) return true;
  return process.step_count == 0 && parameter.clearings >= kFewestBackwards;
}

Finding skipped_by_scaler(const Process& process, ParameterId id) {
  Finding finding =
      unapplied_warning(process, id,
                        {CauseKind::StepSkipped, "Every backward here gave gradients that were infinite or NaN",
                         process.site(process.backwards.back().stack)},
                        {"lower GradScaler's init_scale, or run longer while it halves the scale; or use bfloat16"});
  finding.context = fmt::format("GradScaler skipped all {}.", counted(process.scaler_updates, "step"));
  return finding;
}

Finding left_unstepped(const Process& process, const Optimizer& optimizer, ParameterId id) {
  const Parameter& parameter = process.parameters[id];
  const Site backward = process.site(process.backwards[parameter.first_gradient].stack);
  Finding finding = unapplied_warning(
      process, id,
      {CauseKind::StepSkipped, fmt::format("This {} holds them, and never stepped", optimizer.type),
       process.site(optimizer.built_at)},
      {fmt::format("call its step() after the backward at {}{}", backward.brief(),
                   parameter.clearings > 0 ? ", before the gradients are cleared" : ""),
       "or, if that call stands behind a condition such as a count of accumulated batches, make the condition hold"});
  finding.story = {{Role::Backward, "They get their gradients here", backward}};
  return finding;
}

}  // namespace

RuleResult find_never_stepped(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    const auto has_stepped = [](const auto& entry) { return entry.second.steps > 0; };
    if (std::ranges::all_of(process->optimizers, has_stepped)) continue;
    const bool is_scaler_at_fault = process->step_count == 0 && process->scaler_updates > kUsualSkippedSteps;
    // A compiled step runs no hook, and its writes are not seen.
    const bool may_be_unseen =
        !process->unobserved.empty() || (process->scaler_updates > 0 && process->scaler_updates <= kUsualSkippedSteps);
    const std::vector<uint64_t> wasted = wasted_gradients(*process);
    for (const auto& [number, optimizer] : process->optimizers) {
      if (optimizer.built_at == 0) continue;  // It may step before and after what was recorded.
      ParameterList unmoved = process->list(optimizer.held);
      std::erase_if(unmoved, [&](ParameterId id) {
        const Parameter& parameter = process->parameters[id];
        if (is_scaler_at_fault) return wasted[id] == 0;
        return may_be_unseen || wasted[id] < kFewestBackwards || !would_have_stepped_by_now(*process, parameter);
      });
      if (unmoved.empty() || onset_of(*process)) continue;
      Finding finding = is_scaler_at_fault ? skipped_by_scaler(*process, unmoved[0])
                                           : left_unstepped(*process, optimizer, unmoved[0]);
      finding.parameters = process->names(unmoved);
      result.add_about_parameters(*process, std::move(finding), {.stop_by_step = kAnyStep});
    }
  }
  return result;
}

}  // namespace gradblame
