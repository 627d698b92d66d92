// Who waits for a gradient in vain. unused_parameter.cpp joins them.
#pragma once

#include "analyzer/advice/faults/unused_parameter.h"
#include "analyzer/rules/rule.h"

namespace gradblame {

RuleResult find_unused_by_wrapper(const Job& job);
RuleResult find_unused_by_optimizer(const Job& job);
RuleResult find_zero_filled(const Job& job);

ParameterList without(const ParameterList& all, const ParameterList& removed);

}  // namespace gradblame
