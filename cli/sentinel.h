// An idle process beside the command, in its process group. A signal says nothing of whom else it was sent to, but
// whatever was sent to the group, to every process of a job or by the command's name has reached this one too.
// If gradblame is killed, it kills the command.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <string>

namespace gradblame::cli {

class Sentinel {
 public:
  // The signals that it is asked about must be blocked already. Without a process to spare, it has never seen any.
  Sentinel(pid_t command, const std::string& command_line);
  ~Sentinel();
  Sentinel(const Sentinel&) = delete;
  Sentinel& operator=(const Sentinel&) = delete;

  // Whether it got this signal from the same sender since it was last asked.
  bool also_got(const siginfo_t& signal) const;

 private:
  pid_t pid_ = -1;
  int socket_ = -1;
};

}  // namespace gradblame::cli
