// A step applies again, and whole, what the step before it had applied.
#include <cmath>

#include "analyzer/advice/faults/gradient_handling.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::Account;
using ledger::AuditedStep;
using ledger::Change;
using ledger::SteppedGradient;

bool holds_older(const ledger::Backwards& contents, const SteppedGradient& gradient) {
  return !contents.empty() &&
         (contents.front() < gradient.arrivals[0].backward || contents.back() == ledger::kUnknownBackward);
}

// A scaler or a clip may shrink the carry below what a fit can see, so the writes on the way count as well.
bool survives_in_grad(const SteppedGradient& gradient) {
  const bool is_linear = gradient.account != nullptr && gradient.account->is_linear;
  if (is_linear && gradient.account->carry != 0) return true;
  const auto is_break = [&](const Change& each) {
    const bool may_overwrite = each.kind == Change::Kind::InBackward || each.kind == Change::Kind::Assigned;
    return holds_older(each.lost, gradient) || (each.is_on_path && may_overwrite && is_linear);
  };
  return holds_older(gradient.contents, gradient) && std::ranges::none_of(gradient.changes, is_break);
}

// The earlier step's backwards weigh as much in this one as its own. With momentum they weigh less.
bool is_carried_whole(const SteppedGradient& gradient, const SteppedGradient* earlier) {
  constexpr double kLeastDecay = 3e-3;
  const Account& account = *gradient.account;
  const auto is_one = [&](double ratio) { return std::abs(ratio - 1) < std::max(kLeastDecay, account.residual); };
  if (gradient.has(trace::audit_flag::kShard) &&
      is_one(account.carry / (account.largest * static_cast<double>(account.ranks.size()))))
    return true;
  const Account* before = earlier != nullptr ? earlier->account : nullptr;
  const bool knows_before = before != nullptr && before->is_linear;
  return is_one(account.carry * (knows_before ? before->largest / account.largest : 1));
}

// The line that adds to a sum of the loop's own, if one was seen to; else 0.
StackId add_to_older_sum(const SteppedGradient& gradient) {
  const auto adds = [&](const Change& each) {
    return each.is_on_path && each.kind == Change::Kind::Added && holds_older(each.scaled, gradient);
  };
  const auto found = std::ranges::find_if(gradient.changes, adds);
  return found != gradient.changes.end() ? found->stack : 0;
}

Sightings<NeverCleared> carried_into(const AuditedStep& step, const AuditedStep* earlier) {
  std::map<StackId, NeverCleared> found;
  bool can_tell = false;
  for (const SteppedGradient& gradient : step.gradients) {
    if (step.previous == nullptr || gradient.arrivals.empty() || !gradient.applied.has_values()) continue;
    const bool has_carry = gradient.account != nullptr && gradient.account->carry != 0;
    const bool is_in_grad = gradient.starts_uncleared && survives_in_grad(gradient);
    const bool is_carried =
        is_in_grad || (has_carry && gradient.carries_step &&
                       is_carried_whole(gradient, earlier != nullptr ? earlier->gradient_of(gradient.id) : nullptr));
    const bool lacks_previous =
        gradient.carried.size == 0 && gradient.account != nullptr && !gradient.account->is_linear;
    can_tell = can_tell || is_carried || (!lacks_previous && (!has_carry || earlier != nullptr));
    if (!is_carried) continue;
    const StackId own_sum = is_in_grad ? 0 : add_to_older_sum(gradient);
    const bool is_in_own_sum = !is_in_grad && !gradient.has(trace::audit_flag::kShard);
    const NeverCleared fault{{}, step.previous, step.step, gradient.arrivals[0].backward, is_in_own_sum, own_sum};
    found.try_emplace(own_sum, fault).first->second.parameters.push_back(gradient.id);
  }
  return can_tell ? std::optional(std::move(found)) : std::nullopt;
}

// Its first step on gradients, at a rate above zero, left every weight as it was. Rounding may do that to 16 bits.
bool defers_updates(const Process& process, uint32_t optimizer) {
  const auto first = std::ranges::find_if(
      process.steps, [&](const Step& each) { return each.optimizer == optimizer && each.has_rate; });
  return first != process.steps.end() && std::ranges::all_of(process.list(first->with_gradient), [&](ParameterId id) {
           const Parameter& parameter = process.parameters[id];
           const Ordinal moved_by = parameter.values.moved_by;
           return parameter.values.digest != 0 && !parameter.is_narrow() &&
                  (moved_by == 0 || moved_by > first->ordinal);
         });
}

// Clearing that begins outside an audit is a change of the loop, and starts one.
bool may_clear_after_updates(const AuditedSteps& steps) {
  const Process& process = *steps[0]->process;
  const auto is_cleared_or_unmoved = [&](const SteppedGradient& each) {
    return process.parameters[each.id].values.moved_by == 0 ||
           std::ranges::count(each.changes, Change::Kind::Cleared, &Change::kind) > 0;
  };
  return std::ranges::any_of(steps, [&](const AuditedStep* step) {
    return step->follows_change || std::ranges::any_of(step->gradients, is_cleared_or_unmoved);
  });
}

}  // namespace

void find_never_cleared(const AuditedSteps& steps, RuleResult& result) {
  const AuditedStep* last = nullptr;
  const auto examine = [&](const AuditedStep& step) {
    const AuditedStep* earlier = std::exchange(last, &step);
    return carried_into(step, earlier != nullptr && earlier->step == step.previous ? earlier : nullptr);
  };
  const std::vector<Habit<NeverCleared>> habits = find_habits(steps, examine);
  const Process& process = *steps[0]->process;
  const bool defers = !habits.empty() && defers_updates(process, steps[0]->step->optimizer);
  if (defers && may_clear_after_updates(steps))
    return result.skip("clearing, for an optimizer that does not update the weights at every step()");
  for (const Habit<NeverCleared>& habit : habits) {
    NeverCleared fault = habit.first();
    fault.defers_updates = defers;
    result.add_about_parameters(process, describe(process, fault, habit.onset));
  }
}

}  // namespace gradblame
