// In C++ a module's member and what was registered under its name are two things, and an assignment changes only one.
#pragma once

#include "analyzer/causes/cuts.h"

namespace gradblame {

Cause blame_member_assignment(const std::string& member, Site assignment);

// The assignment that took the parameter, or its `idle` module if that is not 0, out of the forward.
std::optional<Cut> reassigned_member(const ValueGraph& graph, ParameterId id, ModuleId idle);

}  // namespace gradblame
