#pragma once

#include <string>

#include "analyzer/causes/cuts.h"

namespace gradblame {

// In the terms of the program's language.
std::string fix_for(const Process& process, const Cut& cut);

}  // namespace gradblame
