#include "cli/package.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;

// pip puts the package in PREFIX/lib/python3.X/site-packages.
std::string default_python() {
  const fs::path site = package_folder().parent_path(), version = site.parent_path();
  const fs::path own = version.parent_path().parent_path() / "bin" / version.filename();
  return access((site / "torch").c_str(), F_OK) == 0 && access(own.c_str(), X_OK) == 0 ? own.string() : "python3";
}

}  // namespace

void PythonTool::declare(Arguments& arguments) {
  arguments.text("--python", "FILE", python_,
                 "The Python that trains (default: gradblame's own if it has torch, else python3)");
  arguments.text("--cache", "DIR", cache_, "The recorder's cache (default: GRADBLAME_CACHE, else ~/.cache/gradblame)");
}

void PythonTool::become(std::vector<std::string> words) const {
  if (!cache_.empty()) setenv("GRADBLAME_CACHE", cache_.c_str(), 1);
  unsetenv("GRADBLAME_RUN");  // A job script under `run` may call this, and the tool is no part of the job.
  words.insert(words.begin(), {python_.empty() ? default_python() : python_, package_folder() / "_tool.py"});
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execvp(pointers[0], pointers.data());
  throw std::runtime_error(
      fmt::format("cannot run {}: {}. Name the Python that you train with in --python; `report` and `check` need none",
                  words[0], std::strerror(errno)));
}

}  // namespace gradblame::cli
