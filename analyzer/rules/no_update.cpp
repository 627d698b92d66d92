// An optimizer steps on a gradient that is not zero, and the parameter stays the same: always, or from some step on.
#include <fmt/core.h>

#include "analyzer/ledger/ledger.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"
#include "analyzer/rules/values/unmoved.h"

namespace gradblame {
namespace {

constexpr uint64_t kRunsPerEndOfSchedule = 5;  // A schedule may spend the last fifth of a run at zero, or nearly so.
constexpr uint32_t kHalvingsOfConvergedGradient = 4, kHalvingsOfSpentRate = 10;

void find_refused_unscaling(const Process& process, Unmoved& unmoved, RuleResult& result) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || !tells_of(failure->message, TorchError::HalfUnscaled)) return;
  for (const auto& [number, optimizer] : process.optimizers) {
    for (const ParameterId id : process.list(optimizer.held)) {
      const Parameter& parameter = process.parameters[id];
      if ((parameter.values.first_classes & Operand::kHalf) == 0 || parameter.gradients == 0) continue;
      const RefusedUnscaling fault{id, &optimizer, unmoved.cast_of(process, id), failure->stack};
      result.add_about_parameters(process, describe(process, fault));
    }
  }
}

// As in `{"params": ..., "lr": 0}`, which is one way to freeze.
bool writes_zero_rate(const Process& process) {
  const auto is_zero_rate = [](const syntax::Expression& each) { return each.label == api::kRate && each.is_zero(); };
  const auto sets_zero_rate = [&](const syntax::Statement& statement) {
    const syntax::Expression* argument = statement.value.argument(api::kRate);
    const bool assigns_rate = std::ranges::count(statement.targets, api::kRate, &syntax::Access::key) > 0;
    return (argument != nullptr && argument->is_zero()) || (assigns_rate && statement.value.is_zero()) ||
           std::ranges::any_of(statement.value.entries, is_zero_rate);
  };
  return std::ranges::any_of(process.code.users_outlines(), [&](const syntax::Outline* outline) {
    return std::ranges::any_of(outline->statements(), sets_zero_rate);
  });
}

void find_never_moved(const Job& job, Unmoved& unmoved, RuleResult& result) {
  std::vector<std::string> too_early;
  const bool is_way_to_freeze = unmoved.others_move() && writes_zero_rate(*job.processes[0]);
  for (const TrainedParameter& each : job.learning().parameters()) {
    if (!Unmoved::applies_to(each) || unmoved.is_harmless(each)) continue;
    NoUpdate fault = unmoved.explain(each);
    // While others move, its gradient may only be small for its size.
    if (fault.reason == NoUpdate::Reason::TooSmall && unmoved.others_move()) continue;
    const bool is_meant = fault.reason == NoUpdate::Reason::ZeroRate && is_way_to_freeze;
    const bool is_early = Unmoved::is_too_early(each), may_warm_up = Unmoved::may_be_warming_up(each);
    if ((is_early || may_warm_up) && !is_meant) too_early.push_back(each.parameter().name);
    if (is_meant || may_warm_up) fault.severity = Severity::Note;
    if (!is_early) result.add_about_parameters(*each.process, describe(fault), {.same_parameters = true});
  }
  if (too_early.empty()) return;
  // A program that is this short by itself cannot be asked for more.
  if (unmoved.others_move() && job.processes[0]->ended_by == EndedBy::Itself)
    return result.skip("weights that have not moved, after so few steps");
  result.undecided.push_back(too_early_for_moves(job, too_early, kFewestRoundedAway));
}

// The line that left its gradient zero in the last audited step; 0 if none was seen to.
StackId write_of_zeros(const Job& job, const Process& process, ParameterId id) {
  StackId last = 0;
  for (const ledger::AuditedStep& step : ledger::ledger_of(job).of(process).steps) {
    const ledger::SteppedGradient* gradient = step.gradient_of(id);
    if (gradient == nullptr || gradient->arrivals.empty() || !gradient->applied.is_zero()) continue;
    for (const ledger::Change& each : gradient->changes) {
      if (ledger::has_backward(each.lost, gradient->arrivals.back().backward)) last = each.stack;
    }
  }
  return last;
}

bool is_end_of_run(const Process& process, uint64_t from_step) {
  return (process.step_count + 1 - std::min(from_step, process.step_count)) * kRunsPerEndOfSchedule <=
         process.step_count;
}

void judge_zero_rate(const TrainedParameter& each, uint64_t from_step, bool others_learn, RuleResult& result) {
  const Optimizer& optimizer = last_optimizer_of(each);
  const bool is_scheduled = optimizer.scheduled_at != 0;
  if ((is_scheduled || optimizer.rate.halvings() > 0) && is_end_of_run(*each.process, from_step)) {
    result.good_end = fmt::format("the rate reached zero at step {}", from_step);
    return;
  }
  const NoUpdate fault{&each, is_scheduled ? NoUpdate::Reason::ZeroSchedule : NoUpdate::Reason::ZeroRate, 0, from_step,
                       others_learn ? Severity::Note : Severity::Warning};
  result.add_about_parameters(*each.process, describe(fault), {.same_parameters = true});
}

// Where nothing moves any more, and none of these tells why, the verdict leaves the run undecided.
void judge_standstill(const Job& job, const TrainedParameter& each, const Streak& stretch, Unmoved& unmoved,
                      RuleResult& result) {
  const Process& process = *each.process;
  const Trend& rate = last_optimizer_of(each).rate;
  NoUpdate fault{&each, NoUpdate::Reason::TooSmall, 0, process.backwards[stretch.first].step};
  if (each.history().is_stepped_on_zeros) {
    fault.reason = NoUpdate::Reason::ZeroedGradient;
    fault.stack = write_of_zeros(job, process, each.id);
  } else if (each.history().gradient.halvings() >= kHalvingsOfConvergedGradient) {
    result.good_end = fmt::format("it converged by step {}", fault.from_step);
    return;
  } else if (rate.halvings() > 0 && is_end_of_run(process, fault.from_step)) {
    result.good_end = fmt::format("the rate had died away by step {}", fault.from_step);
    return;
  } else if (each.parameter().is_narrow() && !process.has_engine) {
    fault.reason = NoUpdate::Reason::NarrowType;
    fault.stack = unmoved.cast_of(process, each.id);
  } else if (rate.halvings() < kHalvingsOfSpentRate) {
    return;
  }
  result.add_about_parameters(process, describe(fault), {.same_parameters = true});
}

void find_stopped_moving(const Job& job, Unmoved& unmoved, RuleResult& result) {
  for (const TrainedParameter& each : job.learning().parameters()) {
    const std::optional<Streak> at_zero_rate = each.stopped(kHasRate), still = each.stopped(kMoved);
    const bool has_gradients = each.history().steps() > 0 && !each.stopped(kArrived) && !each.stopped(kNonZero);
    if (!has_gradients || (!at_zero_rate && !still)) continue;
    const uint64_t from_step = each.process->backwards[(at_zero_rate ? *at_zero_rate : *still).first].step;
    const bool others_learn = job.learning().goes_on_from(from_step);
    if (at_zero_rate) {
      judge_zero_rate(each, from_step, others_learn, result);
    } else if (!others_learn) {
      judge_standstill(job, each, *still, unmoved, result);
    }
  }
}

}  // namespace

template <>
RuleResult check<FindingKind::NoUpdate>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  Unmoved unmoved(job);
  for (const auto& process : job.processes) find_refused_unscaling(*process, unmoved, result);
  find_never_moved(job, unmoved, result);
  find_stopped_moving(job, unmoved, result);
  if (job.reads_values() && job.processes[0]->step_count > 0 && !job.learning().parameters().empty())
    result.cover("updates");
  return result;
}

}  // namespace gradblame
