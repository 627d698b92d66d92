#include "analyzer/expectations/parameter_rules.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/frameworks.h"
#include "analyzer/advice/remedies.h"
#include "analyzer/expectations/allowances.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/root_causes.h"
#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using Rules = std::map<std::string, const StatedPattern*>;  // By parameter, the first pattern that names it.

// Models that merely exist, such as those of an earlier notebook cell or test, are left out. So is an untrained twin
// of a trained model (an average, a teacher), unless a pattern asks for it by its full name.
class ModelsInUse {
 public:
  explicit ModelsInUse(const Process& process) : process_(process) {
    for (ParameterId id = 0; id < process.parameters.size(); ++id) {
      if (process.parameters[id].gradients > 0) trained_.insert(root(id));
    }
    for (const auto& [number, optimizer] : process.optimizers) {
      for (const ParameterId id : process.list(optimizer.held)) trained_.insert(root(id));
    }
    for (StackId stack = 1; stack < process.trace.stack_count() && process.code.native() == nullptr; ++stack) {
      const Call call = process.code.call(stack);
      const bool is_call = call.origin == Origin::Torch
                               ? call.function.ends_with("_call_impl") || call.function.ends_with("forward")
                               : !is_in_constructor(process.code, stack);
      if (call.module != 0 && is_call) called_.insert(process.root_of(call.module));
    }
  }

  bool has_parameter(ParameterId id, const std::string& glob) const {
    const Parameter& parameter = process_.parameters[id];
    if (parameter.is_buffer || parameter.replaced) return false;
    if (trained_.contains(root(id))) return true;
    return called_.contains(root(id)) && (!contains(parameter.name, "/") || contains(glob, "/"));
  }

 private:
  ModuleId root(ParameterId id) const { return process_.root_of(process_.parameters[id].module); }

  const Process& process_;
  std::set<ModuleId> trained_, called_{0};
};

Rules rules_for(const Job& job, const std::vector<StatedPattern>& patterns, std::set<const StatedPattern*>& matched) {
  Rules rules;
  for (size_t index = 0; !patterns.empty() && index < job.processes.size(); ++index) {
    const Process& process = *job.processes[index];
    const ModelsInUse in_use(process);
    for (const StatedPattern& stated : patterns) {
      const NamePattern pattern(stated.glob);
      for (ParameterId id = 0; id < process.parameters.size(); ++id) {
        const auto matches = [&](const std::string& name) { return pattern.matches(name); };
        const Parameter& parameter = process.parameters[id];
        if (!matches(parameter.name) && std::ranges::none_of(parameter.aliases, matches)) continue;
        if (!in_use.has_parameter(id, stated.glob)) continue;
        rules.try_emplace(process.parameters[id].name, &stated);
        matched.insert(&stated);
      }
    }
  }
  return rules;
}

// Without any optimizer, as in a test of one backward, a gradient is all that can be asked.
std::set<std::string> trained_names(const Job& job) {
  std::set<std::string> names;
  for (const auto& process : job.processes) {
    std::set<ListId> lists;
    for (const Step& step : process->steps) lists.insert(step.trainable);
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

std::string asked_by(const StatedPattern& rule, const char* key) {
  return fmt::format("{} has \"{}\" under {}.", rule.mention.brief(), rule.glob, key);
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
    finding.message = "must train, but got no gradient in " + counted(process.backward_count, "backward");
  }
  return found;
}

void check_trained(const Job& job, const Rules& rules, RuleResult& result) {
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    ParameterList unfed;
    std::vector<Finding> found;
    for (ParameterId id = 0; id < process->parameters.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (parameter.replaced || !rules.contains(parameter.name)) continue;
      if (parameter.gradients == 0) unfed.push_back(id);
      if (parameter.gradients > 0) found.push_back(not_applied(*process, id));
    }
    const auto explain = [&] {
      return unfed.empty() ? std::vector<Finding>() : without_gradient(job, *process, unfed);
    };
    for (Finding& finding : explanations.get(join(process->names(unfed), " "), explain))
      found.push_back(std::move(finding));
    for (Finding& finding : found) {
      if (const auto rule = rules.find(finding.parameters.at(0)); rule != rules.end())
        finding.context = asked_by(*rule->second, "must-train");
      if (process->ended_by != EndedBy::Itself)
        finding.remarks.emplace_back(
            "--steps ended the program, and cannot wait for an optimizer that is built later.");
      finding.fixes.emplace_back("if they are not meant to learn, freeze them and list them under must-stay-frozen");
      result.add_about_parameters(*process, std::move(finding));
    }
  }
}

void check_frozen(const Process& process, const Rules& rules, RuleResult& result) {
  std::map<uint32_t, std::map<ParameterId, Switch>> switches_by_backward;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    const Parameter& parameter = process.parameters[id];
    if (parameter.gradients == 0 || !rules.contains(parameter.name)) continue;
    const Backward& backward = process.backwards[parameter.first_gradient];
    const auto [switches, is_new] = switches_by_backward.try_emplace(parameter.first_gradient);
    if (is_new) switches->second = process.switches_before(backward.begin);
    const auto change = switches->second.find(id);
    const bool was_thawed = change != switches->second.end() && change->second.trainable &&
                            !process.code.is_inside(change->second.stack, "/nn/parameter.py");
    result.add_about_parameters(
        process,
        {.kind = FindingKind::MustStayFrozen,
         .message = "must stay frozen, but got a gradient",
         .context = asked_by(*rules.at(parameter.name), "must-stay-frozen"),
         .parameters = {parameter.name},
         .step = backward.step,
         .cause = was_thawed
                      ? Cause{CauseKind::Unfrozen, "They are made trainable here", process.site(change->second.stack)}
                      : Cause{CauseKind::NeverFrozen, "Nothing froze them, so this backward reached them",
                              process.site(backward.stack)},
         .fixes = {was_thawed ? "leave them out of this unfreeze"
                              : say(process, "freeze them with {freeze}, before {wrapping}")},
         .focus = {.backward = parameter.first_gradient}});
  }
}

}  // namespace

std::vector<Finding> ParameterRules::violations(const Job& job, const std::set<std::string>& reported) {
  const Rules frozen = rules_for(job, expectations_.must_stay_frozen, matched_);
  Rules training = rules_for(job, expectations_.must_train, matched_);
  const std::set<std::string> trained = training.empty() ? std::set<std::string>() : trained_names(job);
  std::erase_if(training, [&](const auto& rule) {
    return frozen.contains(rule.first) || trained.contains(rule.first) || reported.contains(rule.first);
  });
  RuleResult result;
  check_trained(job, training, result);
  for (const auto& process : job.processes) check_frozen(*process, frozen, result);
  return root_causes(job, std::move(result.faults));
}

std::vector<NotJudged> ParameterRules::unmatched(const std::vector<std::string>& parameter_names) const {
  std::vector<NotJudged> gaps;
  for (const auto* patterns : {&expectations_.must_train, &expectations_.must_stay_frozen}) {
    for (const StatedPattern& stated : *patterns) {
      if (matched_.contains(&stated) || expectations_.may_match_nothing(stated.mention)) continue;
      gaps.push_back(
          {GapKind::Unmatched, fmt::format("\"{}\" at {}, which names no parameter of this run.{}", stated.glob,
                                           stated.mention.brief(), pattern_advice(stated.glob, parameter_names))});
    }
  }
  return gaps;
}

}  // namespace gradblame
