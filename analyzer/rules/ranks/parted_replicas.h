// Replicas that the ledger shows to step on different gradients, whatever was meant to average them.
#pragma once

#include <set>

#include "analyzer/rules/rule.h"

namespace gradblame {

// `known` are the parameters of which a wrapper's own events have told that already.
RuleResult find_parted_replicas(const Job& job, const std::set<std::string>& known);

}  // namespace gradblame
