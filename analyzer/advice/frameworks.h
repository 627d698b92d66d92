// Fixes in the terms of the library that brought the state about.
#pragma once

#include "analyzer/causes/lost_gradients.h"

namespace gradblame {

// For parameters that must learn and were frozen at `freeze`.
std::string thawing(const Process& process, const ParameterList& frozen, const Site& freeze);

// For the reentrant checkpoint that is called there.
std::string non_reentrant_setting(const Site& checkpoint);

// What a library offers for this cause; empty if nothing is known.
std::vector<std::string> library_settings(const Process& process, const LostGradient& lost);

}  // namespace gradblame
