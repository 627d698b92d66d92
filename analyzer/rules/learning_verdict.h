// A run is not healthy because no rule spoke, but because the histories of its parameters show learning to its end.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

// `good_end` is what a rule measured to excuse a run in which nothing learns any more; else it is empty.
RuleResult judge_learning(const Job& job, const std::string& good_end);

}  // namespace gradblame
