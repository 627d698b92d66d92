#include "cli/sentinel.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iterator>

#include "cli/process_tree.h"

namespace gradblame::cli {
namespace {

constexpr pid_t kNobody = -1;
constexpr int kAnswerWithinMs = 2000;  // Somebody may have stopped it.

// `pkill -f train.py` must reach it, as it does the command, and `pkill gradblame` must not.
void take_name(const std::string& command_line) {
  prctl(PR_SET_NAME, "sentinel");
  std::ifstream arguments("/proc/self/cmdline");
  const auto room = static_cast<size_t>(std::distance(std::istreambuf_iterator<char>(arguments), {}));
  if (room == 0) return;
  std::memset(program_invocation_name, 0, room);
  ("(sentinel) " + command_line).copy(program_invocation_name, room - 1);
}

[[noreturn]] void stand_by(int socket, pid_t command) {
  for (int number = 0; recv(socket, &number, sizeof number, 0) == sizeof number;) {
    sigset_t asked;
    sigemptyset(&asked);
    sigaddset(&asked, number);
    siginfo_t pending{};
    const timespec now{};
    const pid_t sender = sigtimedwait(&asked, &pending, &now) == number ? pending.si_pid : kNobody;
    send(socket, &sender, sizeof sender, MSG_NOSIGNAL);
  }
  kill_tree(command);
  _exit(0);
}

}  // namespace

Sentinel::Sentinel(pid_t command, const std::string& command_line) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
  pid_ = fork();
  if (pid_ == 0) {
    close(ends[0]);
    take_name(command_line);
    stand_by(ends[1], command);
  }
  close(ends[1]);
  socket_ = ends[0];
}

Sentinel::~Sentinel() {
  if (pid_ > 0) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  close(socket_);
}

bool Sentinel::also_got(const siginfo_t& signal) const {
  pid_t sender = kNobody;
  while (recv(socket_, &sender, sizeof sender, MSG_DONTWAIT) > 0) {  // Answers that came too late.
  }
  pollfd answer{socket_, POLLIN, 0};
  return send(socket_, &signal.si_signo, sizeof signal.si_signo, MSG_NOSIGNAL) > 0 &&
         poll(&answer, 1, kAnswerWithinMs) > 0 && recv(socket_, &sender, sizeof sender, 0) == sizeof sender &&
         sender == signal.si_pid;
}

}  // namespace gradblame::cli
