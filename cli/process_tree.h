#pragma once

#include <sys/types.h>

#include <vector>

namespace gradblame::cli {

std::vector<pid_t> children_of(pid_t parent);

// With SIGKILL: the process, and all that it started and that is still its own.
void kill_tree(pid_t root);

}  // namespace gradblame::cli
