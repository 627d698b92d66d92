#include "cli/process_tree.h"

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace gradblame::cli {
namespace {

std::multimap<pid_t, pid_t> processes_by_parent() {
  std::multimap<pid_t, pid_t> processes;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string status;
    std::getline(std::ifstream(entry.path() / "stat"), status);
    pid_t parent = 0;
    char state = 0;
    std::istringstream(status.substr(status.rfind(')') + 1)) >> state >> parent;
    if (parent != 0 && entry.path().filename() == status.substr(0, status.find(' ')))
      processes.emplace(parent, std::stoi(status));
  }
  return processes;
}

}  // namespace

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& [its_parent, process] : processes_by_parent()) {
    if (its_parent == parent) children.push_back(process);
  }
  return children;
}

// Each is stopped before its children are looked for, so that it can neither start another nor leave them orphans.
void kill_tree(pid_t root) {
  std::vector<pid_t> stopped;
  for (std::vector<pid_t> level{root}; !level.empty();) {
    for (const pid_t process : level) kill(process, SIGSTOP);
    stopped.insert(stopped.end(), level.begin(), level.end());
    const auto processes = processes_by_parent();
    std::vector<pid_t> below;
    for (const pid_t parent : level) {
      for (auto [each, end] = processes.equal_range(parent); each != end; ++each) below.push_back(each->second);
    }
    level = std::move(below);
  }
  for (auto process = stopped.rbegin(); process != stopped.rend(); ++process) kill(*process, SIGKILL);
}

}  // namespace gradblame::cli
