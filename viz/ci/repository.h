// Turns a finding's paths into those of the repository, which is how a code host knows its files.
#pragma once

#include <filesystem>
#include <string>

#include "analyzer/expectations/verdict.h"

namespace gradblame {

std::filesystem::path repository_around(std::filesystem::path folder);  // Its top; empty if there is none.

// `file` is absolute or relative to `working_folder`. The result stays absolute if the file is in no repository.
std::filesystem::path repository_path(const std::string& working_folder, const std::string& file);

// The line to pin a finding to: the cause's, or else the first in its story. Null if it has none.
const Frame* anchor_of(const Finding& finding);

}  // namespace gradblame
