// A cut gives zeros and not None where a compiled region or a pipeline fills them in for an unused result.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

RuleResult find_zero_filled(const Job& job);

}  // namespace gradblame
