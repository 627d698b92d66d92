// Applies allowances to findings, and remembers which were of no use.
#pragma once

#include <set>
#include <span>

#include "analyzer/expectations/verdict.h"

namespace gradblame {

class Allowances {
 public:
  explicit Allowances(const Expectations& expectations) : expectations_(expectations) {}

  // For the findings of one job: fills in `allowed_by`, takes what is covered from `unexpected`, and sets the standing
  // of those that are wholly covered.
  void apply(std::span<JudgedFinding> findings);

  std::vector<UnusedAllowance> unused(const std::vector<std::string>& parameter_names) const;

 private:
  void apply(const Allowance& allowance, std::span<JudgedFinding> findings);

  const Expectations& expectations_;
  std::set<const Allowance*> used_;
  std::set<const StatedPattern*> used_patterns_;
};

// The line that a finding is filed under: the user's own if there is one. Null if it blames none.
const Frame* blamed_frame(const Finding& finding);

// " Did you mean ...?" if the pattern matches no name but another would; else empty.
std::string pattern_advice(const std::string& glob, const std::vector<std::string>& names);

}  // namespace gradblame
