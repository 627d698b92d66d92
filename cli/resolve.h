#pragma once

#include <filesystem>

namespace gradblame::cli {

// Finds the lines of the C++ programs in a run that this machine made. What fails is told in the report.
void resolve_own_run(const std::filesystem::path& run_folder) noexcept;

}  // namespace gradblame::cli
