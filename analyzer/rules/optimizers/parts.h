// The ways in which gradients come to nothing although they arrive. optimizer_mismatch.cpp joins them.
#pragma once

#include "analyzer/rules/rule.h"

namespace gradblame {

RuleResult find_not_stepped(const Job& job);
RuleResult find_loose_leaves(const Job& job, const Process& process);
RuleResult find_stale_copies(const Job& job, const Process& process);

}  // namespace gradblame
