#include "analyzer/expectations/verdict.h"

#include <algorithm>

namespace gradblame {

size_t Verdict::count(Standing standing) const {
  return static_cast<size_t>(std::count_if(findings.begin(), findings.end(),
                                           [&](const JudgedFinding& each) { return each.standing == standing; }));
}

void Verdict::add_gap(NotJudged gap) {
  gaps.push_back({std::move(gap)});
  if (outcome != Outcome::Failed) outcome = Outcome::CouldNotJudge;
}

const char* name_of(Outcome outcome) {
  return outcome == Outcome::Passed ? "passed" : outcome == Outcome::Failed ? "failed" : "not-judged";
}

const char* name_of(Standing standing) {
  return standing == Standing::Fails ? "fails" : standing == Standing::Allowed ? "allowed" : "below-level";
}

}  // namespace gradblame
