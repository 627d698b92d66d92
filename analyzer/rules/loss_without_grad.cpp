// Backward was called on a tensor whose graph reaches no parameter.
#include "analyzer/advice/faults/loss_without_grad.h"

#include <set>

#include "analyzer/causes/dropped.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

bool was_refused(const Backward& backward) {
  return backward.failed() && tells_of(backward.error, TorchError::NoGradFn);
}

// The first of the backwards at the end of the run that went through and reached nothing; kNone if there are none.
// Gradients with respect to an input (saliency, an attack) also reach no parameter, so they are suspect only if an
// optimizer goes on stepping, and nothing learns.
uint32_t first_to_go_nowhere(const Job& job, const Process& process) {
  const auto goes_nowhere = [](const Backward& each) {
    return each.completed() && each.accumulates() && each.reached == 0 && each.undefined == 0;
  };
  const Folded<Backward>& backwards = process.backwards;
  if (backwards.empty() || process.steps.empty()) return kNone;
  if (std::ranges::none_of(process.parameters, &Parameter::gradients))
    return goes_nowhere(backwards[0]) && process.steps.back().with_gradient == 0 ? 0 : kNone;
  const auto first =
      static_cast<uint32_t>(backwards.rend() - std::find_if_not(backwards.rbegin(), backwards.rend(), goes_nowhere));
  const auto has_stopped_there = [&](const TrainedParameter& each) {
    const std::optional<Streak> late = each.stopped(kArrived);
    return late && late->first >= first;
  };
  const bool has_stalled = first < backwards.size() && !job.learning().goes_on_from(backwards[first].step) &&
                           std::ranges::any_of(job.learning().parameters(), has_stopped_there);
  return has_stalled ? first : kNone;
}

using Groups = std::vector<LostGradient>;

bool is_frozen(const LostGradient& lost) { return lost.cut.cause.kind == CauseKind::RequiresGradOff; }

template <class Wanted>
Groups those(const Groups& groups, Wanted wanted) {
  Groups found;
  std::copy_if(groups.begin(), groups.end(), std::back_inserter(found), wanted);
  return found;
}

// The group that ranks highest is the cause.
template <class Rank>
LossWithoutGradFault blame_highest(size_t backward, LossWithoutGradFault::Reason reason, Groups groups, Rank rank) {
  const auto highest = std::ranges::max_element(groups, {}, rank);
  LostGradient blamed = std::move(*highest);
  groups.erase(highest);
  return {backward, reason, std::move(blamed), std::move(groups)};
}

std::optional<LossWithoutGradFault> examine_loss(const Job& job, const Process& process, size_t index) {
  using Reason = LossWithoutGradFault::Reason;
  ParameterList all;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    if (!process.parameters[id].is_buffer && !process.parameters[id].replaced) all.push_back(id);
  }
  std::set<ParameterId> held;
  for (const auto& [number, optimizer] : process.optimizers)
    held.insert(process.list(optimizer.held).begin(), process.list(optimizer.held).end());
  const auto is_held = [&](const LostGradient& lost) {
    return held.empty() || std::any_of(lost.parameters.begin(), lost.parameters.end(),
                                       [&](ParameterId id) { return held.contains(id); });
  };
  const auto by_suspicion = [&](const LostGradient& lost) {
    return std::tuple(is_held(lost), lost.cut.cause.kind != CauseKind::Unknown, UINT32_MAX - lost.doubt,
                      lost.blamed_op);
  };
  const Groups groups = explain_lost_gradients(job, process, index, all);
  // Layers that are frozen beside a real cut are frozen on purpose.
  const Groups cut = those(groups, [](const LostGradient& lost) { return lost.reaches_loss && !is_frozen(lost); });
  const Groups frozen = those(groups, [](const LostGradient& lost) { return lost.reaches_loss && is_frozen(lost); });
  const bool is_frozen_held = std::ranges::any_of(frozen, is_held);
  if (std::ranges::any_of(cut, is_held) || (!cut.empty() && !is_frozen_held))
    return blame_highest(index, Reason::CutOff, cut, by_suspicion);
  if (!process.backwards[index].failed() && !is_frozen_held) return std::nullopt;
  const Groups left_out = those(groups, [&](const LostGradient& lost) {
    const bool is_unused =
        lost.cut.cause.kind == CauseKind::NeverCalled || lost.cut.cause.kind == CauseKind::OutputDropped;
    const bool has_optimizer = !held.empty() && is_held(lost);
    return is_unused && has_optimizer && process.parameters[lost.parameters[0]].gradients == 0;
  });
  const bool has_trained =
      std::ranges::any_of(process.backwards, [](const Backward& each) { return each.reached != 0; });
  if (!frozen.empty() && (left_out.empty() || has_trained))
    return blame_highest(index, Reason::Frozen, frozen, &LostGradient::blamed_op);
  if (const std::optional<LostGradient> constant = explain_constant_loss(job, process, index, groups))
    return LossWithoutGradFault{index, Reason::ConstantLoss, *constant};
  if (!left_out.empty()) return blame_highest(index, Reason::LeftOut, left_out, &LostGradient::blamed_op);
  return LossWithoutGradFault{index, Reason::NoParameterSeen};
}

}  // namespace

template <>
RuleResult check<FindingKind::LossWithoutGrad>(const Job& job) {
  RuleResult result;
  if (job.hides_training()) result.cover("failed backward passes");
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    const auto& backwards = process->backwards;
    const auto refused = std::ranges::find_if(backwards, was_refused);
    const size_t first = refused != backwards.end() ? static_cast<size_t>(refused - backwards.begin())
                                                    : first_to_go_nowhere(job, *process);
    if (first == kNone) continue;
    const size_t index = refused != backwards.end() ? first : process->with_ops_like(first);
    const auto explain = [&] {
      const std::optional<LossWithoutGradFault> fault = examine_loss(job, *process, index);
      return fault ? std::vector{describe(job, *process, *fault)} : std::vector<Finding>();
    };
    for (Finding& finding : explanations.get(*process, likeness_of(*process, backwards[index], {}), explain)) {
      finding.step = backwards[first].step;
      result.add(*process, std::move(finding));
    }
  }
  return result;
}

}  // namespace gradblame
