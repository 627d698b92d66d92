// Every rank trains a parameter of the same name and shape, and nothing averages its gradients.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

RuleResult find_outside_wrapper(const Job& job);

}  // namespace gradblame
