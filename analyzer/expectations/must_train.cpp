// A parameter trains if, at some time of the run, a gradient arrived, was not zero, was applied, and moved it.
#include <algorithm>

#include "analyzer/advice/faults/zero_gradient.h"
#include "analyzer/advice/findings.h"
#include "analyzer/advice/frameworks.h"
#include "analyzer/advice/remedies.h"
#include "analyzer/expectations/stated_rules.h"
#include "analyzer/rules/values/unmoved.h"
#include "analyzer/rules/values/zero_causes.h"

namespace gradblame {
namespace {

// Without any optimizer, as in a test of one backward, a gradient is all that can be asked.
std::set<std::string> names_with_applied_gradients(const Job& job) {
  std::set<std::string> names;
  for (const auto& process : job.processes) {
    std::set<ListId> lists;
    for (const Step& step : process->steps.representatives()) lists.insert(step.trainable);
    std::set<ParameterId> stepped;
    for (const ListId list : lists) stepped.insert(process->list(list).begin(), process->list(list).end());
    std::set<ListId> asked_lists;
    for (const Backward& backward : process->backwards)
      asked_lists.insert(backward.accumulates() ? 0 : backward.reached);
    std::set<ParameterId> asked;  // Of autograd.grad.
    for (const ListId list : asked_lists) asked.insert(process->list(list).begin(), process->list(list).end());
    for (ParameterId id = 0; id < process->parameters.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (parameter.updated ||
          ((parameter.gradients > 0 || asked.contains(id)) && (stepped.contains(id) || process->optimizers.empty())))
        names.insert(parameter.name);
    }
  }
  return names;
}

Finding not_applied(const Process& process, ParameterId id) {
  const auto holds = [&](const auto& entry) {
    const ParameterList& held = process.list(entry.second.held);
    return has_parameter(held, id);
  };
  const auto holder = std::find_if(process.optimizers.begin(), process.optimizers.end(), holds);
  const bool is_held = holder != process.optimizers.end();
  const Site built = process.site((is_held ? holder : process.optimizers.begin())->second.built_at);
  return {.kind = FindingKind::MustTrain,
          .message = "must train, but nothing applied their gradients",
          .parameters = {process.parameters[id].name},
          .cause = is_held
                       ? Cause{CauseKind::StepSkipped, "This optimizer holds them, and did not step", built}
                       : Cause{CauseKind::NotInOptimizer, "This optimizer is not given them, nor is any other", built},
          .fixes = {is_held ? "call its step() after backward" : "add them to the optimizer's parameters"}};
}

// The first backward that could have fed them; a later one may belong to another loss.
std::vector<Finding> without_gradient(const Job& job, const Process& process, ParameterList unfed) {
  std::vector<Finding> found;
  const auto switches = process.switches_before(process.trace.end());
  std::erase_if(unfed, [&](ParameterId id) {
    const auto change = switches.find(id);
    if (change == switches.end() || change->second.trainable) return false;
    found.push_back({.kind = FindingKind::MustTrain,
                     .parameters = {process.parameters[id].name},
                     .cause = {CauseKind::RequiresGradOff, "They are frozen here", process.site(change->second.stack)},
                     .fixes = {thawing(process, {id}, process.site(change->second.stack))}});
    return true;
  });
  const auto backward = std::find_if(process.backwards.begin(), process.backwards.end(),
                                     [](const Backward& each) { return each.completed() && each.accumulates(); });
  if (!unfed.empty() && backward != process.backwards.end()) {
    const auto index = static_cast<size_t>(backward - process.backwards.begin());
    for (const LostGradient& lost : explain_lost_gradients(job, process, index, unfed)) {
      found.push_back(finding_from(job, process, index, FindingKind::MustTrain, lost));
      found.back().fixes = {fix_for(process, lost.cut)};
      std::erase_if(unfed, [&](ParameterId id) { return has_parameter(lost.parameters, id); });
    }
  }
  if (!unfed.empty())
    found.push_back({.kind = FindingKind::MustTrain,
                     .parameters = process.names(unfed),
                     .cause = {.label = "No backward reached them"}});
  for (Finding& finding : found) {
    finding.step = 0;
    finding.message = "must train, but got no gradient in " + counted(process.backward_count, "backward pass");
  }
  return found;
}

void add_violation(const Process& process, const Rules& rules, Finding finding, RuleResult& result) {
  finding.kind = FindingKind::MustTrain;
  finding.severity = Severity::Error;
  if (const auto rule = rules.find(finding.parameters.at(0)); rule != rules.end())
    finding.context = asked_by(*rule->second, FindingKind::MustTrain);
  finding.fixes.emplace_back("if they are not meant to learn, freeze them and list them under must-stay-frozen");
  result.add_about_parameters(process, std::move(finding));
}

void find_without_steps(const Job& job, const Rules& rules, RuleResult& result) {
  const std::set<std::string> applied = names_with_applied_gradients(job);
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    ParameterList unfed;
    std::vector<Finding> found;
    for (ParameterId id = 0; id < process->parameters.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (parameter.replaced || !rules.contains(parameter.name) || applied.contains(parameter.name)) continue;
      parameter.gradients == 0 ? unfed.push_back(id) : found.push_back(not_applied(*process, id));
    }
    const auto explain = [&] {
      return unfed.empty() ? std::vector<Finding>() : without_gradient(job, *process, unfed);
    };
    std::ranges::move(explanations.get(*process, join(process->names(unfed), " "), explain), std::back_inserter(found));
    for (Finding& finding : found) {
      if (process->ended_by != EndedBy::Itself)
        finding.remarks.emplace_back(
            "--steps ended the program, and cannot wait for an optimizer that is built later.");
      add_violation(*process, rules, std::move(finding), result);
    }
  }
}

// Neither a literal zero nor a rate of zero is an excuse here. Only a bias that cancels out is, as it changes nothing.
void find_without_moves(const Job& job, const Rules& rules, RuleResult& result) {
  ZeroCauses zeros;
  Unmoved unmoved(job);
  std::vector<std::string> too_early;
  for (const TrainedParameter& each : job.learning().parameters()) {
    if (!rules.contains(each.parameter().name) || each.ever(kApplied) != Seen::Yes) continue;
    std::optional<Finding> finding;
    bool is_too_early = false;
    if (each.ever(kNonZero) == Seen::No && each.parameter().values.zeroed_in != kNone) {
      const ZeroCause cause = zeros.of(each);
      if (cause.reason == ZeroCause::Reason::Cancels && !each.parameter().is_matrix()) continue;
      is_too_early = !cause.is_for_any_input() && (!has_settled(*each.process) || may_warm_up(*each.process, cause));
      finding = describe(ZeroGradient{&each, cause});
    } else if (Unmoved::applies_to(each) && !unmoved.is_harmless(each)) {
      is_too_early = Unmoved::is_too_early(each) || Unmoved::may_be_warming_up(each);
      finding = describe(unmoved.explain(each));
    }
    if (is_too_early) too_early.push_back(each.parameter().name);
    if (is_too_early || !finding) continue;
    finding->message = "must train, but " + finding->message;
    add_violation(*each.process, rules, std::move(*finding), result);
  }
  if (!too_early.empty()) result.undecided.push_back(too_early_for_moves(job, too_early, kFewestRoundedAway));
}

}  // namespace

RuleResult check_must_train(const Job& job, const Rules& rules) {
  RuleResult result;
  if (rules.empty()) return result;
  find_without_steps(job, rules, result);
  find_without_moves(job, rules, result);
  return result;
}

}  // namespace gradblame
