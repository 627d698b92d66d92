// The backwards of one line enter a step with different coefficients, because a write scaled the sum so far, or added
// to it what it had already. Weights that a loop gives each backward by itself, as in PCGrad, are its own choice.
#include <cmath>

#include "analyzer/advice/faults/gradient_weight.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::Change;
using ledger::SteppedGradient;

// Of those on the line of the last, in their order.
std::vector<double> coefficients_of_like_backwards(const Process& process, const SteppedGradient& gradient) {
  const double least = kLeastKnownShare * gradient.account->largest;
  std::vector<double> coefficients;
  for (const ledger::Arrival& each : gradient.arrivals) {
    const ledger::Share* share = gradient.account->share_of(process, each.backward);
    const bool is_alike =
        process.backwards[each.backward].stack == process.backwards[gradient.arrivals.back().backward].stack;
    if (share != nullptr && is_alike && each.sketch.has_values() &&
        ledger::has_backward(gradient.contents, each.backward))
      coefficients.push_back(std::abs(share->coefficient) < least ? least : share->coefficient);
  }
  return coefficients;
}

bool scales_running_sum(const Change& change, const SteppedGradient& gradient) {
  const bool is_whole = ledger::has_backward(change.scaled, gradient.arrivals.back().backward);
  const bool is_own = !change.scaled.empty() && change.scaled.front() >= gradient.arrivals[0].backward &&
                      change.scaled.front() != ledger::kUnknownBackward;
  const bool is_sum =
      change.scaled.size() > 1 || change.is_added_to || (change.kind == Change::Kind::Added && change.is_in_place);
  return (change.is_scaling() || change.kind == Change::Kind::Added) && change.has_factor() && is_own && !is_whole &&
         is_sum;
}

Sightings<UnevenSum> uneven_sums_in(const ledger::AuditedStep& step) {
  std::map<StackId, UnevenSum> found;
  bool can_tell = false;
  for (const SteppedGradient& gradient : step.gradients) {
    if (gradient.account == nullptr || !gradient.account->is_linear || gradient.arrivals.size() < 2) continue;
    can_tell = true;
    const std::vector<double> coefficients = coefficients_of_like_backwards(*step.process, gradient);
    if (coefficients.size() < 2 || spread_of(coefficients) < kLeastSpread) continue;
    const auto culprit = std::ranges::find_if(gradient.changes, [&](const Change& each) {
      return each.is_on_path && each.stack != 0 && (each.adds_again || scales_running_sum(each, gradient));
    });
    if (culprit == gradient.changes.end()) continue;
    const UnevenSum fault{{}, step.step, culprit->stack, culprit->adds_again, coefficients};
    found.try_emplace(culprit->stack, fault).first->second.parameters.push_back(gradient.id);
  }
  return can_tell ? std::optional(std::move(found)) : std::nullopt;
}

}  // namespace

void find_uneven_sums(const AuditedSteps& steps, RuleResult& result) {
  const Process& process = *steps[0]->process;
  for (const Habit<UnevenSum>& habit : find_habits(steps, uneven_sums_in)) {
    const bool is_large =
        habit.is_mostly([](const UnevenSum& each) { return spread_of(each.coefficients) >= kLargeSpread; });
    result.add_about_parameters(process, describe(process, habit.first(), habit.onset, is_large),
                                {.same_parameters = true});
  }
}

}  // namespace gradblame
