// The Python package that this program is part of.
#pragma once

#include <filesystem>

namespace gradblame::cli {

// The program is <package>/bin/gradblame.
inline std::filesystem::path package_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

}  // namespace gradblame::cli
