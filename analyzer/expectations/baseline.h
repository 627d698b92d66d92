// Turns today's failing findings into allowances.
#pragma once

#include <string>

#include "analyzer/expectations/verdict.h"

namespace gradblame {

// `text`, the present content of `file`, with an allowance for each failing finding added at its end. They hold no
// line number. Throws BadConfig if the file is written in a way that cannot be added to.
std::string with_baseline(std::string text, const std::string& file, const Verdict& verdict);

}  // namespace gradblame
