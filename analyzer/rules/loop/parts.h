// The parts of the rules on what the loop does with gradients. `steps` are the audited ones of one optimizer.
#pragma once

#include "analyzer/rules/loop/habits.h"

namespace gradblame {

void find_never_cleared(const AuditedSteps& steps, RuleResult& result);
void find_dropped_backwards(const ledger::ProcessAudits& audits, const AuditedSteps& steps, RuleResult& result);
void find_leaks(const AuditedSteps& steps, RuleResult& result);
void find_wrong_clips(const ledger::ProcessAudits& audits, const Process& process, RuleResult& result);
void find_clips_by_shard(const JointSteps& steps, RuleResult& result);
RuleResult find_idle_clips(const Job& job, const Process& process);

void find_uneven_sums(const AuditedSteps& steps, RuleResult& result);
void find_uneven_tokens(const ledger::JobLedger& ledger, const JointSteps& steps, RuleResult& result);
void find_undivided_sums(const ledger::JobLedger& ledger, const JointSteps& steps, RuleResult& result);

}  // namespace gradblame
