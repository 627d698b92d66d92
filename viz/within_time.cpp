#include "viz/within_time.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

namespace gradblame {
namespace {

using Clock = std::chrono::steady_clock;

// Each result ends in a zero byte.
[[noreturn]] void serve(int pipe, size_t first, size_t count, const std::function<std::string(size_t)>& work) {
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (pipe != STDERR_FILENO) dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
  try {
    for (size_t index = first; index < count; ++index) {
      const std::string result = work(index) + '\0';
      for (size_t sent = 0; sent < result.size();) {
        const ssize_t bytes = write(pipe, result.data() + sent, result.size() - sent);
        if (bytes < 0 && errno != EINTR) _exit(1);
        sent += bytes < 0 ? 0 : static_cast<size_t>(bytes);
      }
    }
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

void collect(int pipe, Clock::time_point deadline, std::vector<std::string>& results) {
  std::string partial;
  std::array<char, 1U << 16> buffer{};
  for (pollfd waiting{pipe, POLLIN, 0}; Clock::now() < deadline;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (poll(&waiting, 1, std::max(static_cast<int>(left.count()), 0)) <= 0) continue;
    const ssize_t bytes = read(pipe, buffer.data(), buffer.size());
    if (bytes < 0 && errno == EINTR) continue;
    if (bytes <= 0) return;
    const size_t searched = partial.size();
    partial.append(buffer.data(), static_cast<size_t>(bytes));
    for (size_t end = partial.find('\0', searched); end != std::string::npos; end = partial.find('\0')) {
      results.push_back(partial.substr(0, end));
      partial.erase(0, end + 1);
    }
  }
}

}  // namespace

std::vector<std::string> within_time(size_t count, std::chrono::milliseconds limit,
                                     const std::function<std::string(size_t)>& work) {
  const Clock::time_point deadline = Clock::now() + limit;
  std::vector<std::string> results;
  for (std::array<int, 2> ends{}; results.size() < count && Clock::now() < deadline && pipe(ends.data()) == 0;) {
    const pid_t child = fork();
    if (child == 0) serve(ends[1], results.size(), count, work);
    close(ends[1]);
    if (child > 0) {
      collect(ends[0], deadline, results);
      kill(child, SIGKILL);
      while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
      }
    }
    close(ends[0]);
    results.emplace_back();  // The one that it stopped at.
  }
  results.resize(count);
  return results;
}

}  // namespace gradblame
