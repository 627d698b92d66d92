// A frozen parameter gets no gradient, and neither a step nor any other write changes it during training.
#include "analyzer/expectations/stated_rules.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

using SwitchesByBackward = std::map<uint32_t, std::map<ParameterId, Switch>>;

Finding got_gradient(const Process& process, ParameterId id, SwitchesByBackward& known_switches) {
  const uint32_t first = process.parameters[id].first_gradient;
  const Backward& backward = process.backwards[first];
  const auto [switches, is_new] = known_switches.try_emplace(first);
  if (is_new) switches->second = process.switches_before(backward.begin);
  const auto change = switches->second.find(id);
  const bool was_thawed = change != switches->second.end() && change->second.trainable &&
                          !process.code.is_inside(change->second.stack, FrameRole::NewParameter);
  return {.kind = FindingKind::MustStayFrozen,
          .message = "must stay frozen, but got a gradient",
          .step = backward.step,
          .cause = was_thawed
                       ? Cause{CauseKind::Unfrozen, "They are made trainable here", process.site(change->second.stack)}
                       : Cause{CauseKind::NeverFrozen, "Nothing froze them, so this backward reached them",
                               process.site(backward.stack)},
          .fixes = {was_thawed ? "leave them out of this unfreeze"
                               : say(process, "freeze them with {freeze}, before {wrapping}")},
          .focus = {.backward = first}};
}

// A .grad that the program assigned, or that was left from before they were frozen.
Finding was_stepped(const Process& process, ParameterId id) {
  const auto step = std::ranges::find_if(
      process.steps, [&](const Step& each) { return has_parameter(process.list(each.with_gradient), id); });
  return {.kind = FindingKind::MustStayFrozen,
          .message = "must stay frozen, but were stepped",
          .step = step->step,
          .cause = {CauseKind::OptimizerStep, "They have a .grad at this step, although no backward gave them one",
                    process.site(step->stack)},
          .fixes = {"leave them out of this optimizer, or leave their .grad None"}};
}

Finding was_written(const Process& process, const History& history) {
  const uint32_t seen_in = std::min(history.changed_without_gradient, history.applied.first_yes);
  return {.kind = FindingKind::MustStayFrozen,
          .message = "must stay frozen, but changed during training",
          .step = seen_in != kNone ? process.backwards[seen_in].step : 0,
          .cause = history.changed_at != 0
                       ? Cause{CauseKind::InplaceOp, "This writes them", process.site(history.changed_at)}
                       : Cause{.label = "The write was not seen, and may lie in an earlier step"},
          .fixes = {"leave them out of that write: requires_grad does not protect a weight from it"}};
}

std::optional<Finding> violation_by(const Process& process, ParameterId id, SwitchesByBackward& known_switches) {
  const Parameter& parameter = process.parameters[id];
  const History& history = parameter.history;
  if (parameter.gradients > 0) return got_gradient(process, id, known_switches);
  // A wrapper's zeros for a .grad change nothing, but for weight decay.
  if (history.steps() > 0 && history.moved.ever() != Seen::No) return was_stepped(process, id);
  const bool is_written_unread = parameter.updated && !process.trace.observed(trace::Observation::Values);
  if (history.changed_without_gradient != kNone || is_written_unread) return was_written(process, history);
  return std::nullopt;
}

}  // namespace

RuleResult check_must_stay_frozen(const Job& job, const Rules& rules) {
  RuleResult result;
  for (const auto& process : job.processes) {
    SwitchesByBackward known_switches;
    for (ParameterId id = 0; id < process->parameters.size() && !rules.empty(); ++id) {
      const auto rule = rules.find(process->parameters[id].name);
      std::optional<Finding> finding = rule != rules.end() ? violation_by(*process, id, known_switches) : std::nullopt;
      if (!finding) continue;
      finding->parameters = {rule->first};
      finding->context = asked_by(*rule->second, FindingKind::MustStayFrozen);
      result.add_about_parameters(*process, std::move(*finding));
    }
  }
  return result;
}

}  // namespace gradblame
