// Ranks apply one averaged gradient to copies of a parameter that were not the same to begin with.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

RuleResult find_replicas_apart(const Job& job);

}  // namespace gradblame
