// The two rules that run only where the configuration names parameters for them.
#pragma once

#include <fmt/core.h>

#include "analyzer/expectations/expectations.h"
#include "analyzer/rules/rule.h"

namespace gradblame {

using Rules = std::map<std::string, const StatedPattern*>;  // By parameter, the first pattern that names it.

RuleResult check_must_train(const Job& job, const Rules& rules);
RuleResult check_must_stay_frozen(const Job& job, const Rules& rules);

inline std::string asked_by(const StatedPattern& rule, FindingKind kind) {
  return fmt::format("{} has \"{}\" under {}.", rule.mention.brief(), rule.glob, name_of(kind));
}

}  // namespace gradblame
