#include "cli/looker.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <utility>

namespace gradblame::cli {
namespace {

constexpr int kFirstToGoWithoutMemory = 1000, kRestPerWork = 10;
constexpr int kOutOfMemory = 2;  // An exit status.

std::chrono::microseconds duration_of(const timeval& time) {
  return std::chrono::seconds(time.tv_sec) + std::chrono::microseconds(time.tv_usec);
}

}  // namespace

Looker::~Looker() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(answer_);
}

void Looker::start(const std::function<std::string()>& look, uint64_t most_bytes) {
  began_ = Clock::now();
  next_look_ = began_ + least_interval_;
  answer_ = memfd_create("answer", MFD_CLOEXEC);
  const pid_t forked = answer_ >= 0 ? fork() : -1;
  pid_ = std::max(forked, 0);
  if (forked < 0) close(answer_);
  if (forked != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::ofstream("/proc/self/oom_score_adj") << kFirstToGoWithoutMemory;
  rlimit limit{};
  getrlimit(RLIMIT_DATA, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur, most_bytes);
  setrlimit(RLIMIT_DATA, &limit);
  try {
    const std::string answer = look();
    _exit(write(answer_, answer.data(), answer.size()) == std::ssize(answer) ? 0 : 1);
  } catch (const std::bad_alloc&) {
    _exit(kOutOfMemory);
  } catch (const std::exception&) {
    _exit(1);  // Nothing to judge yet. Whatever it is, the last report will tell.
  }
}

std::optional<std::string> Looker::collect() {
  int status = 0;
  rusage used{};
  if (pid_ == 0 || wait4(pid_, &status, WNOHANG, &used) != pid_) return std::nullopt;
  pid_ = 0;
  if (WIFEXITED(status) && WEXITSTATUS(status) == kOutOfMemory) ++times_out_of_memory_;
  next_look_ = std::max(next_look_, began_ + (duration_of(used.ru_utime) + duration_of(used.ru_stime)) * kRestPerWork);
  std::string answer(static_cast<size_t>(std::max<off_t>(lseek(answer_, 0, SEEK_END), 0)), '\0');
  const bool is_whole = pread(answer_, answer.data(), answer.size(), 0) == std::ssize(answer);
  close(answer_);
  return is_whole && status == 0 ? std::optional(std::move(answer)) : std::nullopt;
}

}  // namespace gradblame::cli
