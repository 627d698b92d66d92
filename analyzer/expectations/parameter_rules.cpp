#include "analyzer/expectations/parameter_rules.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/expectations/allowances.h"
#include "analyzer/expectations/stated_rules.h"
#include "analyzer/rules/root_causes.h"
#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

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
      const bool is_call =
          call.origin == Origin::Torch ? call.is(FrameRole::Forward) : !is_in_constructor(process.code, stack);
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

}  // namespace

Violations ParameterRules::violations(const Job& job, const std::set<std::string>& reported) {
  const Rules frozen = rules_for(job, expectations_.must_stay_frozen, matched_);
  Rules training = rules_for(job, expectations_.must_train, matched_);
  std::erase_if(training,
                [&](const auto& rule) { return frozen.contains(rule.first) || reported.contains(rule.first); });
  RuleResult result = check_must_train(job, training);
  result.add_all(check_must_stay_frozen(job, frozen));
  return {root_causes(job, std::move(result.faults)), std::move(result.undecided)};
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
