// What the ledger's silence speaks for.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

// Lists what was audited as covered, and as skipped what is no sum of backwards, or could not be read.
void tell_coverage(const Job& job, RuleResult& result);

}  // namespace gradblame
