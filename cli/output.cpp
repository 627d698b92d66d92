#include "cli/output.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "viz/plain_text.h"

namespace gradblame::cli {

Screen screen_of(std::FILE* stream) {
  winsize size{};
  if (ioctl(fileno(stream), TIOCGWINSZ, &size) != 0) return {};
  const char *refusal = std::getenv("NO_COLOR"), *terminal = std::getenv("TERM");
  return {(refusal == nullptr || *refusal == '\0') && (terminal == nullptr || std::string_view(terminal) != "dumb"),
          size.ws_col == 0 ? Screen::kWidest : std::clamp<size_t>(size.ws_col, Screen::kNarrowest, Screen::kWidest)};
}

void print(std::FILE* stream, std::string_view text) {
  const bool written = std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  if (!written && stream == stdout)
    throw std::runtime_error(std::string("cannot write to standard output: ") + std::strerror(errno));
}

void say(std::string_view message) { print(stderr, "gradblame: " + printable(message) + "\n"); }

std::string format_by_ending(std::string_view file, const std::vector<std::string>& formats) {
  for (const std::string& name : formats) {
    if (file.ends_with("." + name) || (name == "markdown" && file.ends_with(".md"))) return name;
  }
  return "text";
}

void write_file(const std::filesystem::path& path, std::string_view text, mode_t mode) {
  std::error_code ignored;
  const auto existing = std::filesystem::symlink_status(path, ignored);
  const bool in_place =
      std::filesystem::exists(existing) && !std::filesystem::is_regular_file(existing);  // A pipe, a link.
  const std::string draft = in_place ? path.string() : fmt::format("{}.{}.part", path.string(), getpid());
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);
  std::FILE* file = descriptor < 0 ? nullptr : fdopen(descriptor, "wb");
  bool written = file != nullptr && std::fwrite(text.data(), 1, text.size(), file) == text.size();
  written = file != nullptr && std::fclose(file) == 0 && written;
  if (written && (in_place || std::rename(draft.c_str(), path.c_str()) == 0)) return;
  const std::string reason = std::strerror(errno);
  if (!in_place) std::remove(draft.c_str());
  throw std::runtime_error(fmt::format("cannot write {}: {}", path.string(), reason));
}

}  // namespace gradblame::cli
