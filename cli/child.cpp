#include "cli/child.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>

namespace gradblame::cli {
namespace {

constexpr std::chrono::milliseconds kBetweenPolls{50};

// Their numbers cannot be reused until this process has waited for them.
std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string status;
    std::getline(std::ifstream(entry.path() / "stat"), status);
    pid_t parent = 0;
    char state = 0;
    std::istringstream(status.substr(status.rfind(')') + 1)) >> state >> parent;
    if (parent == getpid()) children.push_back(std::stoi(status));
  }
  return children;
}

}  // namespace

Child::Child(const std::vector<std::string>& command) {
  sigemptyset(&forwarded_);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU})
    sigaddset(&forwarded_, signal);
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &forwarded_, &original_mask_);
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &original_mask_);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  const int error = posix_spawnp(&pid_, arguments[0], nullptr, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot run " + command[0]);
  std::signal(SIGPIPE, SIG_IGN);  // A closed standard error must not end this process before the command.
}

std::optional<int> Child::wait(std::chrono::milliseconds patience) {
  const timespec limit{patience.count() / 1000, (patience.count() % 1000) * 1'000'000};
  siginfo_t received{};
  const int signal = sigtimedwait(&forwarded_, &received, &limit);
  // What the terminal sends (Ctrl-C) has reached the whole process group already, but a hang-up only the session's
  // leader.
  const bool reached_group = received.si_code == SI_KERNEL && (signal != SIGHUP || getsid(0) != getpid());
  if (signal > 0 && signal != SIGCHLD && !reached_group && received.si_pid != pid_) send(signal);
  int status = 0;
  if (waitpid(pid_, &status, WNOHANG) != pid_) return std::nullopt;
  for (const timespec now{}; sigtimedwait(&forwarded_, nullptr, &now) > 0;) {
  }
  sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
  return status;
}

// A rank that waits in a collective never runs its handler for SIGTERM, and would outlive its launcher.
int Child::end(std::chrono::seconds grace) {
  using Clock = std::chrono::steady_clock;
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  send(SIGTERM);
  const Clock::time_point deadline = Clock::now() + grace;
  std::optional<int> status;
  while (!(status = wait(kBetweenPolls))) {
    if (Clock::now() >= deadline) send(SIGKILL);
  }
  // One that is stuck in a driver does not end even then.
  for (auto orphans = own_children(); !orphans.empty() && Clock::now() < deadline + grace; orphans = own_children()) {
    for (const pid_t orphan : orphans) {
      if (waitpid(orphan, nullptr, WNOHANG) == 0 && Clock::now() >= deadline) kill(orphan, SIGKILL);
    }
    std::this_thread::sleep_for(kBetweenPolls);
  }
  return *status;
}

void Child::send(int signal) const { kill(pid_, signal); }

int end_like(int wait_status) {
  if (!WIFSIGNALED(wait_status)) return WEXITSTATUS(wait_status);
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(WTERMSIG(wait_status), SIG_DFL);
  std::raise(WTERMSIG(wait_status));
  return 128 + WTERMSIG(wait_status);
}

}  // namespace gradblame::cli
