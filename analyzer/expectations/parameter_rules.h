// must-train and must-stay-frozen: what is legal in PyTorch, but not what this project means.
#pragma once

#include <set>

#include "analyzer/expectations/expectations.h"
#include "analyzer/model/job.h"

namespace gradblame {

struct Violations {
  std::vector<Finding> findings;
  std::vector<NotJudged> undecided;
};

class ParameterRules {
 public:
  explicit ParameterRules(const Expectations& expectations) : expectations_(expectations) {}

  // `reported` are parameters that another finding tells of already; must-train leaves them out.
  Violations violations(const Job& job, const std::set<std::string>& reported);

  // The patterns that named no parameter of any job so far. After a rename they would guard nothing.
  std::vector<NotJudged> unmatched(const std::vector<std::string>& parameter_names) const;

 private:
  const Expectations& expectations_;
  std::set<const StatedPattern*> matched_;
};

}  // namespace gradblame
