// The reductions that the backwards of a step have in common, and the weight that each gives to one token.
#pragma once

#include "analyzer/ledger/ledger.h"

namespace gradblame::ledger {

// One reduction in one backward.
struct LossShare {
  const Share* share;
  const AuditedBackward* backward;
  const LossOp* op;

  double token_weight() const { return share->coefficient * op->inner; }
  double weight() const { return share->coefficient * op->outer; }  // Of its result.
};

// By their lines, which are the same on every rank. Weights can be compared only within one.
std::map<std::string, std::vector<LossShare>> reductions_of(const JobLedger& ledger, const Account& account);

// The product of the factors by which the step was clipped on its way.
double clipping_factor(const Account& account);

}  // namespace gradblame::ledger
