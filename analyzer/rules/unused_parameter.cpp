// A parameter got no gradient although DDP's reducer waited for one, or an optimizer held it.
#include <algorithm>
#include <set>

#include "analyzer/model/terms.h"
#include "analyzer/rules/unused/parts.h"

namespace gradblame {

ParameterList without(const ParameterList& all, const ParameterList& removed) {
  const std::set<ParameterId> gone(removed.begin(), removed.end());
  ParameterList rest;
  std::copy_if(all.begin(), all.end(), std::back_inserter(rest), [&](ParameterId id) { return !gone.contains(id); });
  return rest;
}

template <>
RuleResult check<FindingKind::UnusedParameter>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result = find_unused_by_wrapper(job);
  result.add_all(find_unused_by_optimizer(job));
  result.add_all(find_zero_filled(job));
  const Process& first = *job.processes[0];
  if (first.step_count == 0) {
    if (!first.reducers.empty()) result.cover(say(first, "the gradients that {ddp} waits for"));
    result.skip("which parameters learn, as no optimizer stepped");
  }
  return result;
}

}  // namespace gradblame
