// The Python package that this program is part of.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/command.h"

namespace gradblame::cli {

// The program is <package>/bin/gradblame.
inline std::filesystem::path package_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

// The package's _tool.py, for the subcommands that must ask the user's own torch.
class PythonTool {
 public:
  void declare(Arguments& arguments);

  // Replaces this process, or throws.
  [[noreturn]] void become(std::vector<std::string> words) const;

 private:
  std::string python_, cache_;
};

}  // namespace gradblame::cli
