#pragma once

#include <filesystem>

namespace gradblame {

// It lies in a folder where a library keeps the code that it fetched, and may fetch it again.
bool is_downloaded(const std::filesystem::path& file);

}  // namespace gradblame
