// Changes a file that is the user's, and not gradblame's.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace gradblame::cli {

// "it is read-only", also for a user whom permissions do not bind. Empty if it may be changed.
std::string why_left_alone(const std::filesystem::path& path);

// In place, so that it keeps its owner, group, permissions, attributes and links. Throws with the path and the reason;
// the file is then as it was.
void rewrite_file(const std::filesystem::path& path, std::string_view text);

}  // namespace gradblame::cli
