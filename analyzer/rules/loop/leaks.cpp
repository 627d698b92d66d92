// A step applies what a loss left behind on its way to another optimizer's network. The coefficients are then the
// usual ones, so the order of the arrivals decides.
#include "analyzer/advice/faults/gradient_handling.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::AuditedStep;
using ledger::SteppedGradient;

// The step of another optimizer that applies this backward, and holds none of the same parameters.
const Step* other_step_on(const AuditedStep& own, const Backward& backward) {
  const Process& process = *own.process;
  const auto is_own = [&](ParameterId id) { return own.gradient_of(id) != nullptr; };
  const auto is_reached = [&](ParameterId id) { return has_parameter(process.list(backward.reached), id); };
  const uint32_t last = process.backward_before(own.step->ordinal);
  const Ordinal end = last + 1 < process.backwards.size() ? process.backwards[last + 1].begin : process.trace.end();
  for (auto step = std::ranges::upper_bound(process.steps, backward.begin, {}, &Step::ordinal);
       step != process.steps.end() && step->ordinal < end; ++step) {
    const ParameterList& theirs = process.list(step->with_gradient);
    if (std::ranges::none_of(theirs, is_own) && std::ranges::any_of(theirs, is_reached)) return step.pin();
  }
  return nullptr;
}

// A critic lies between another network and that one's loss, so its gradients arrive first in that backward. A trunk
// that several heads share gets its gradients last, and is meant to collect them all.
bool only_passes_through(const AuditedStep& own, const Backward& backward, const std::set<ParameterId>& theirs) {
  const ParameterList& order = own.process->list(backward.reached);
  const auto first_of_theirs = std::ranges::find_if(order, [&](ParameterId id) { return theirs.contains(id); });
  return std::none_of(first_of_theirs, order.end(), [&](ParameterId id) { return own.gradient_of(id) != nullptr; });
}

const ledger::Sketch* arrival_of(const SteppedGradient& gradient, uint32_t backward) {
  const auto found = std::ranges::find(gradient.arrivals, backward, &ledger::Arrival::backward);
  const bool counts = found != gradient.arrivals.end() && found->sketch.has_values();
  return counts ? &found->sketch : nullptr;
}

std::optional<LeakedGradient> leak_of(const AuditedStep& step, uint32_t index, const std::set<uint32_t>& entered) {
  const Process& process = *step.process;
  const Backward& foreign = process.backwards[index];
  const Step* other = other_step_on(step, foreign);
  if (other == nullptr) return std::nullopt;
  const std::set theirs(process.list(other->with_gradient).begin(), process.list(other->with_gradient).end());
  const auto is_own = [&](uint32_t each) {
    const ParameterList& reached = process.list(process.backwards[each].reached);
    const auto is_known = [&](ParameterId id) { return step.gradient_of(id) != nullptr || theirs.contains(id); };
    const bool follows_their_step = process.backwards[each].begin > other->ordinal;
    return process.backwards[each].stack != foreign.stack && std::ranges::all_of(reached, is_known) &&
           (follows_their_step || std::ranges::none_of(reached, [&](ParameterId id) { return theirs.contains(id); }));
  };
  const auto own = std::find_if(entered.rbegin(), entered.rend(), is_own);
  if (own == entered.rend() || !only_passes_through(step, foreign, theirs)) return std::nullopt;
  LeakedGradient fault{.foreign = process.backwards.pin(index), .own = process.backwards.pin(*own), .step = step.step};
  fault.is_spent = other->ordinal < fault.own->begin;
  double agreement = 0;
  for (const SteppedGradient& gradient : step.gradients) {
    const ledger::Sketch* leaked = arrival_of(gradient, index);
    if (leaked == nullptr || !ledger::has_entered(process, gradient, index)) continue;
    fault.parameters.push_back(gradient.id);
    if (const ledger::Sketch* meant = arrival_of(gradient, *own))
      agreement += dot(*leaked, *meant) / leaked->length() / meant->length();
  }
  fault.is_opposed = agreement < 0;
  return fault;
}

Sightings<LeakedGradient> leaks_into(const AuditedStep& step) {
  std::set<uint32_t> entered;
  for (const SteppedGradient& gradient : step.gradients) {
    for (const ledger::Arrival& each : gradient.arrivals) {
      if (each.sketch.has_values() && ledger::has_entered(*step.process, gradient, each.backward))
        entered.insert(each.backward);
    }
  }
  std::map<StackId, LeakedGradient> found;
  for (const uint32_t index : entered.size() > 1 ? entered : std::set<uint32_t>()) {
    if (std::optional<LeakedGradient> fault = leak_of(step, index, entered))
      found.try_emplace(fault->foreign->stack, *fault);
  }
  // Where this optimizer steps more often than the other, only some of its steps follow the other's backward.
  return found.empty() ? std::nullopt : std::optional(std::move(found));
}

}  // namespace

void find_leaks(const AuditedSteps& steps, RuleResult& result) {
  const Process& process = *steps[0]->process;
  if (process.optimizers.size() < 2) return;
  for (const Habit<LeakedGradient>& habit : find_habits(steps, leaks_into)) {
    LeakedGradient fault = habit.first();
    fault.is_opposed = habit.is_mostly(std::mem_fn(&LeakedGradient::is_opposed));
    result.add_about_parameters(process, describe(process, fault), {.same_parameters = true});
  }
}

}  // namespace gradblame
