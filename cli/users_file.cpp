#include "cli/users_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "analyzer/expectations/config_text.h"
#include "analyzer/lore/files.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;

bool write_from(int descriptor, std::string_view text, size_t offset) {
  while (offset < text.size()) {
    const ssize_t written = pwrite(descriptor, &text[offset], text.size() - offset, static_cast<off_t>(offset));
    if (written <= 0) return false;
    offset += static_cast<size_t>(written);
  }
  return true;
}

bool overwrite(int descriptor, std::string_view text) {
  return write_from(descriptor, text, 0) && ftruncate(descriptor, std::ssize(text)) == 0 && fsync(descriptor) == 0;
}

}  // namespace

std::string why_left_alone(const fs::path& path) {
  if ((fs::status(path).permissions() & fs::perms::owner_write) == fs::perms::none || access(path.c_str(), W_OK) != 0)
    return "it is read-only";
  // The folders that also hold the current one say nothing of this file.
  const fs::path from_here = fs::relative(path);
  bool is_cached = is_downloaded(from_here);
  for (fs::path folder = from_here.parent_path(); folder.has_filename() && folder.filename() != "..";
       folder = folder.parent_path())
    is_cached = is_cached || fs::exists(folder / "CACHEDIR.TAG");
  return is_cached ? "it lies in a cache of downloaded files" : "";
}

void rewrite_file(const fs::path& path, std::string_view text) {
  if (const std::string reason = why_left_alone(path); !reason.empty())
    throw std::runtime_error(fmt::format("{} is left as it is, since {}", path.string(), reason));
  const std::string old = read_bytes(path);
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &before);
  // It grows first, so that a full disk shows before any old byte is lost.
  const int descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  const bool is_written = descriptor >= 0 && write_from(descriptor, text, old.size()) && overwrite(descriptor, text);
  const std::string reason = std::strerror(errno);
  if (!is_written && descriptor >= 0) overwrite(descriptor, old);
  if (descriptor >= 0) close(descriptor);
  sigprocmask(SIG_SETMASK, &before, nullptr);
  if (!is_written) throw std::runtime_error(fmt::format("cannot write {}: {}", path.string(), reason));
}

}  // namespace gradblame::cli
