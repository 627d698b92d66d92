// A module that was given to DDP has no trainable parameter.
#include "analyzer/advice/faults/nothing_to_train.h"

#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

StackId last_freeze_before(const Process& process, const Wrap& wrap) {
  if (wrap.frozen.empty()) return 0;
  Switch last;
  const auto switches = process.switches_before(wrap.ordinal);
  for (const ParameterId id : wrap.frozen) {
    if (switches.contains(id) && switches.at(id).ordinal > last.ordinal) last = switches.at(id);
  }
  return last.stack != 0 ? last.stack : process.parameters[wrap.frozen.back()].declared_at;
}

}  // namespace

template <>
RuleResult check<FindingKind::NothingToTrain>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  for (const auto& process : job.processes) {
    if (process->wraps.empty() || process->wraps.back().is_earlier()) continue;
    const Wrap& wrap = process->wraps.back();
    const bool refused = wrap.kind == kDdp && wrap.reducer == 0 && wrap.frozen.size() == wrap.parameters.size();
    const bool survived = process->fatal_failure() == nullptr && process->exited;
    if (refused && !survived)
      result.add(*process, describe(*process, NothingToTrainFault{wrap, last_freeze_before(*process, wrap)}));
  }
  return result;
}

}  // namespace gradblame
