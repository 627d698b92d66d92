// The command of a second run, for a finding whose line the first could not give.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradblame::cli {

// `command` is what followed `--`. A log may be shared, and arguments may hold a token, so unless `shows_arguments`
// only the words up to the script are given.
std::string second_run(std::string_view option, const std::vector<std::string>& command, bool shows_arguments);

}  // namespace gradblame::cli
