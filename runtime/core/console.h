// The recorder's few words on standard error.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <string_view>
#include <tuple>
#include <utility>

namespace gradblame::runtime {

inline std::pair<dev_t, ino_t> present_console() {
  struct stat status {};
  return fstat(STDERR_FILENO, &status) == 0 ? std::pair(status.st_dev, status.st_ino) : std::pair<dev_t, ino_t>();
}

inline std::pair<dev_t, ino_t> console_at_start;

// Silent if the program has since given that descriptor to a file of its own. Safe in a signal handler.
inline void say(std::string_view text) {
  if (present_console() == console_at_start) std::ignore = write(STDERR_FILENO, text.data(), text.size());
}

}  // namespace gradblame::runtime
