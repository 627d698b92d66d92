// Gradients arrive, and no step applies them: it never comes, ceases to come, or finds them cleared.
#include "analyzer/advice/faults/not_stepped.h"

#include <algorithm>

#include "analyzer/control/guards_between.h"
#include "analyzer/lore/api.h"
#include "analyzer/model/ending.h"
#include "analyzer/rules/optimizers/parts.h"
#include "analyzer/rules/values/onset.h"

namespace gradblame {
namespace {

constexpr uint64_t kUsualSkippedSteps = 2;   // GradScaler skips a few while it looks for its scale.
constexpr uint64_t kFewestBackwards = 2;     // One backward beside an optimizer is a look at the gradients.
constexpr uint64_t kFewestAccumulated = 16;  // While nothing clears them, the loop may only have begun to accumulate.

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

bool ran_to_its_end(const Process& process) {
  return ending_of(process) == Ending::Finished && process.ended_by == EndedBy::Itself;
}

// In a run that was cut off, gradients may still be adding up, or the optimizer may belong to a later stage.
bool would_have_stepped_by_now(const Process& process, const Parameter& parameter) {
  return ran_to_its_end(process) || (process.step_count == 0 && parameter.clearings >= kFewestBackwards);
}

void find_never_stepped(const Process& process, RuleResult& result) {
  if (std::ranges::all_of(process.optimizers, [](const auto& entry) { return entry.second.steps > 0; })) return;
  const bool is_scaler_at_fault = process.step_count == 0 && process.scaler_updates > kUsualSkippedSteps;
  // A compiled step runs no hook, and its writes are not seen.
  const bool may_be_unseen =
      !process.unobserved.empty() || (process.scaler_updates > 0 && process.scaler_updates <= kUsualSkippedSteps);
  const std::vector<uint64_t> wasted = wasted_gradients(process);
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.built_at == 0) continue;  // It may step before and after what was recorded.
    NotStepped fault{is_scaler_at_fault ? NotStepped::Reason::SkippedByScaler : NotStepped::Reason::NoStep,
                     process.list(optimizer.held), &optimizer};
    std::erase_if(fault.parameters, [&](ParameterId id) {
      if (is_scaler_at_fault) return wasted[id] == 0;
      return may_be_unseen || wasted[id] < kFewestBackwards ||
             !would_have_stepped_by_now(process, process.parameters[id]);
    });
    if (!fault.parameters.empty() && !onset_of(process))
      result.add_about_parameters(process, describe(process, fault), {.stop_by_step = kAnyStep});
  }
}

// A later stage builds an optimizer of its own, and leaves out the step.
void find_successor_never_stepped(const Process& process, RuleResult& result) {
  if (!ran_to_its_end(process) || !process.unobserved.empty()) return;
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.steps > 0 || optimizer.backwards_before == 0) continue;
    NotStepped fault{NotStepped::Reason::NoStep, process.list(optimizer.held), &optimizer};
    std::erase_if(fault.parameters, [&, first = optimizer.backwards_before](ParameterId id) {
      const Parameter& parameter = process.parameters[id];
      const Answers& applied = parameter.history.applied;
      const bool was_applied_only_before = applied.yes > 0 && applied.last_yes < first;
      const bool goes_on = parameter.gradients > 0 && parameter.last_gradient >= first + kFewestAccumulated;
      return !was_applied_only_before || !goes_on || applied.has_stopped(kApplied.fewest);
    });
    if (fault.parameters.empty() || process.backwards.back().is_non_finite()) continue;
    const uint32_t last = process.parameters[fault.parameters[0]].last_gradient;
    fault.late = {optimizer.backwards_before, last, last - optimizer.backwards_before + 1};
    result.add_about_parameters(process, describe(process, fault), {.stop_by_step = kAnyStep});
  }
}

// Setting a .grad to None runs no op, so the call is looked for between a backward and the step.
std::vector<NotStepped::Line> clearing_before(const Process& process, StackId step) {
  for (const Call& call : process.code.calls(step)) {
    if (call.origin != Origin::User) continue;
    const syntax::Outline& outline = process.code.outline(call.file_id);
    const syntax::Statement* own = outline.at(call.line);
    bool follows_backward = false;
    uint32_t line = 0;
    for (const syntax::Statement& each : outline.statements()) {
      if (own == nullptr || each.function != own->function || each.first >= own->first) continue;
      if (each.value.call(api::kAnyBackward) != nullptr) {
        follows_backward = true;
        line = 0;
      } else if (follows_backward && each.value.call({api::kZeroGrad}) != nullptr) {
        line = each.first;
      }
    }
    if (line != 0) return {{call.stack, line}};
  }
  return {};
}

std::map<uint32_t, const Step*> last_steps(const Process& process) {
  std::map<uint32_t, const Step*> found;
  // A repeat is followed by one more of its turns.
  for (const Step& step : process.steps.representatives()) found[step.optimizer] = std::addressof(step);
  return found;
}

// Dropping some gradients is a way to freeze a layer for a while. Dropping all is a slip.
void find_always_cleared(const Process& process, RuleResult& result) {
  for (const auto& [optimizer, step] : last_steps(process)) {
    if (step->with_gradient != 0) continue;
    NotStepped fault{NotStepped::Reason::ClearedFirst, process.list(step->trainable), nullptr, step};
    std::erase_if(fault.parameters, [&, before = step->ordinal](ParameterId id) {
      const Parameter& parameter = process.parameters[id];
      // FSDP1 gives no .grad to a parameter that lies wholly in another rank's shard.
      const bool may_lack_grad = parameter.is_sharded && !parameter.is_under_fsdp2;
      return parameter.history.applied.yes > 0 || may_lack_grad || parameter.gradients < kFewestBackwards ||
             process.backwards[parameter.first_gradient].begin > before;
    });
    if (fault.parameters.empty()) continue;
    fault.lines = clearing_before(process, step->stack);
    result.add_about_parameters(process, describe(process, fault), {.stop_by_step = step->step});
  }
}

bool is_no_longer_applied(const Process& process, ParameterId id) {
  const Answers& applied = process.parameters[id].history.applied;
  if (!applied.has_stopped(kApplied.fewest)) return false;
  // A scaler or a guard rightly drops gradients that are not finite.
  if (process.backwards[std::min<size_t>(applied.final_no.last, process.backwards_with_values() - 1)].is_non_finite())
    return false;
  const bool may_add_up = has_parameter(process.list(process.backwards[applied.final_no.last].continued), id);
  return !may_add_up || applied.final_no.observations >= kFewestAccumulated;
}

// The step either goes on and finds the gradients cleared, or a guard keeps it from running.
void blame_last_step(const Process& process, const Step* step, const Backward& first_unapplied, NotStepped& fault) {
  fault.step = step;
  if (step->ordinal > first_unapplied.begin) {
    fault.reason = NotStepped::Reason::ClearedFirst;
    fault.lines = clearing_before(process, step->stack);
    return;
  }
  fault.reason = NotStepped::Reason::NoStep;
  for (const GuardOnWay& each : guards_between(process.code, first_unapplied.stack, step->stack)) {
    if (!each.ends_training) fault.lines.push_back({each.stack, each.guard.line});
  }
}

// A later stage may stop stepping one network while another learns.
void find_no_longer_stepped(const Job& job, const Process& process, RuleResult& result) {
  if (process.has_gaps || !process.unobserved.empty()) return;
  std::map<uint32_t, ParameterList> by_optimizer;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    if (is_no_longer_applied(process, id)) by_optimizer[process.parameters[id].history.optimizer].push_back(id);
  }
  const std::map<uint32_t, const Step*> last_step_of = last_steps(process);
  for (auto& [number, parameters] : by_optimizer) {
    const Streak late = process.parameters[parameters[0]].history.applied.final_no;
    const Backward& first = process.backwards[late.first];
    NotStepped fault{.reason = NotStepped::Reason::NoWrite, .parameters = std::move(parameters), .late = late};
    if (job.learning().goes_on_from(process.backwards[late.last].step)) fault.severity = Severity::Note;
    // Weights that are written by other means, such as an average, owe nothing to their gradients.
    if (number == 0 && (fault.severity == Severity::Note || !process.steps.empty())) continue;
    if (number != 0) blame_last_step(process, last_step_of.at(number), first, fault);
    result.add_about_parameters(process, describe(process, fault), {.stop_by_step = first.step});
  }
}

}  // namespace

RuleResult find_not_stepped(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    find_never_stepped(*process, result);
    find_successor_never_stepped(*process, result);
    find_always_cleared(*process, result);
    find_no_longer_stepped(job, *process, result);
  }
  return result;
}

}  // namespace gradblame
