#include "trace/life.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>

namespace gradblame::trace {
namespace {

constexpr int kStateField = 3, kStartField = 22;  // Of /proc/PID/stat, as proc(5) numbers them.
constexpr int64_t kNanoseconds = 1'000'000'000;

struct ProcessStatus {
  pid_t id = 0;
  char state = 0;
  int64_t start = 0;  // In clock ticks since the boot.
};

std::string first_line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::optional<ProcessStatus> status_of(const std::string& process) {
  const std::string line = first_line_of("/proc/" + process + "/stat");
  ProcessStatus status;
  std::istringstream(line) >> status.id;
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  fields >> status.state;
  std::string skipped;
  for (int field = kStateField + 1; field < kStartField; ++field) fields >> skipped;
  return fields >> status.start ? std::optional(status) : std::nullopt;
}

// Where process ids mean what they mean here. Empty if /proc is missing, or is that of another namespace.
std::string id_space() {
  std::error_code error;
  const std::string ids = std::filesystem::read_symlink("/proc/self/ns/pid", error).string();
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  const std::optional<ProcessStatus> own = status_of("self");
  return error || boot.empty() || !own || own->id != getpid() ? "" : boot + "/" + ids;
}

int64_t now_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * kNanoseconds + time.tv_nsec;
}

}  // namespace

std::string own_identity() {
  const std::string space = id_space();
  const std::optional<ProcessStatus> own = status_of("self");
  return space.empty() || !own ? "" : space + " " + std::to_string(own->id) + " " + std::to_string(own->start);
}

Life life_of(std::string_view identity) {
  std::string space;
  pid_t id = 0;
  int64_t start = 0;
  std::istringstream fields{std::string(identity)};
  if (!(fields >> space >> id >> start) || id <= 0 || space != id_space()) return Life::Unknown;
  const std::optional<ProcessStatus> status = status_of(std::to_string(id));
  // /proc may hide other users' processes.
  if (!status) return kill(id, 0) != 0 && errno == ESRCH ? Life::Ended : Life::Unknown;
  return status->start == start && status->state != 'Z' && status->state != 'X' ? Life::Running : Life::Ended;
}

int64_t own_start_time() {
  const std::optional<ProcessStatus> own = status_of("self");
  if (!own) return 0;
  return now_on(CLOCK_REALTIME) - now_on(CLOCK_BOOTTIME) + own->start * (kNanoseconds / sysconf(_SC_CLK_TCK));
}

}  // namespace gradblame::trace
