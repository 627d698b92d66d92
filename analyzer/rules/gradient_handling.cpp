// The loop applies other gradients than it means to: never cleared, thrown away, left over from another loss, or
// clipped in vain.
#include "analyzer/rules/loop/coverage.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {

template <>
RuleResult check<FindingKind::GradientHandling>(const Job& job) {
  if (job.hides_training() || job.processes[0]->step_count == 0) return {};
  if (const std::string why = why_no_ledger(job); !why.empty())
    return {.skipped = {"clearing, clipping and accumulation, " + why}};
  RuleResult result;
  const ledger::JobLedger& ledger = ledger::ledger_of(job);
  for (const auto& process : job.processes) {
    const ledger::ProcessAudits& audits = ledger.of(*process);
    for (const AuditedSteps& steps : by_optimizer(audits)) {
      const size_t known = result.faults.size();
      find_never_cleared(steps, result);
      // What is never cleared also keeps every other loss's gradient.
      if (result.faults.size() == known) find_leaks(steps, result);
      find_dropped_backwards(audits, steps, result);
    }
    find_wrong_clips(audits, *process, result);
  }
  for (const JointSteps& steps : by_optimizer(ledger)) find_clips_by_shard(steps, result);
  result.add_all(on_each_kind_of_rank(job, "calls of clipping", find_idle_clips));
  tell_coverage(job, result);
  return result;
}

}  // namespace gradblame
