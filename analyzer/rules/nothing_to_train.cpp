// A module that was given to DDP has no trainable parameter.
#include <fmt/core.h>

#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

Finding describe(const Process& process, const Wrap& wrap) {
  Switch last;
  const auto switches = process.switches_before(wrap.ordinal);
  for (const ParameterId id : wrap.frozen) {
    if (switches.contains(id) && switches.at(id).ordinal > last.ordinal) last = switches.at(id);
  }
  const Site wrapped = process.site(wrap.stack);
  Finding finding{
      .kind = FindingKind::NothingToTrain,
      .message = fmt::format("DDP was given {}, which has no trainable parameter", process.module_label(wrap.module)),
      .context = fmt::format("DDP refused it at {}.", wrapped.brief()),
      .parameters = process.names(wrap.frozen),
      .cause = {CauseKind::RequiresGradOff, "It has no parameters at all", wrapped},
      .fixes = {"if this module is not meant to learn, use it without a wrapper: there is nothing to average"}};
  if (wrap.frozen.empty()) return finding;
  const StackId frozen_at = last.stack != 0 ? last.stack : process.parameters[wrap.frozen.back()].declared_at;
  finding.cause = {CauseKind::RequiresGradOff, "Its last trainable parameter is frozen here", process.site(frozen_at)};
  finding.story = {{Role::Failed, "and it is wrapped here", wrapped}};
  finding.fixes.emplace_back("if it is, leave the parameters that should learn trainable before it is wrapped");
  return finding;
}

}  // namespace

template <>
RuleResult check<FindingKind::NothingToTrain>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  for (const auto& process : job.processes) {
    for (const Wrap& wrap : process->wraps) {
      if (wrap.is_earlier()) continue;
      const bool refused = wrap.kind == "DDP" && wrap.reducer == 0 && wrap.frozen.size() == wrap.parameters.size();
      const bool survived = process->fatal_failure() == nullptr && process->exited;
      if (refused && !survived && &wrap == &process->wraps.back()) result.add(*process, describe(*process, wrap));
    }
  }
  return result;
}

}  // namespace gradblame
