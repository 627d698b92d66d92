// Tokens, micro-batches, ranks or parameters that should weigh the same in a step do not.
#include "analyzer/rules/loop/parts.h"

namespace gradblame {

// gradient-handling says what the ledger covers, for both.
template <>
RuleResult check<FindingKind::GradientWeight>(const Job& job) {
  RuleResult result;
  if (job.hides_training() || !why_no_ledger(job).empty()) return result;
  const ledger::JobLedger& ledger = ledger::ledger_of(job);
  for (const auto& process : job.processes) {
    for (const AuditedSteps& steps : by_optimizer(ledger.of(*process))) find_uneven_sums(steps, result);
  }
  for (const JointSteps& steps : by_optimizer(ledger)) {
    find_uneven_tokens(ledger, steps, result);
    find_undivided_sums(ledger, steps, result);
  }
  return result;
}

}  // namespace gradblame
