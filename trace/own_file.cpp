#include "trace/own_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace gradblame::trace {
namespace {

constexpr rlim_t kHighDescriptor = 1000;

// The kernel hands out the lowest free number. A high one leaves the program's numbers as they would have been, and
// no other thread comes by it between a check and the write that follows.
int open_high(const std::string& path, int flags, mode_t mode) {
  const int low = open(path.c_str(), O_RDWR | O_CLOEXEC | flags, mode);
  if (low < 0) fail(errno, "cannot open " + path);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const int high = fcntl(low, F_DUPFD_CLOEXEC, static_cast<int>(std::min(kHighDescriptor, limit.rlim_cur * 3 / 4)));
  if (high < 0) return low;
  close(low);
  return high;
}

}  // namespace

void fail(int error, const std::string& what) { throw std::system_error(error, std::generic_category(), what); }

OwnFile::OwnFile(std::string path, int flags, mode_t mode)
    : path_(std::move(path)),
      descriptor_(open_high(path_, O_CREAT | flags, mode)),
      identity_(identity_of(AT_FDCWD, path_.c_str())) {}

OwnFile::~OwnFile() {
  if (is_ours(identity_of(descriptor_))) close(descriptor_);
}

// Not fstat, which makes a network file system flush.
OwnFile::Identity OwnFile::identity_of(int descriptor, const char* path) {
  struct statx status {};
  if (statx(descriptor, path, AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_NLINK, &status) != 0) return {};
  return {makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino, status.stx_nlink > 0};
}

// A program that copies its folder has this very file open too, but only to read it.
bool OwnFile::is_ours(const Identity& found) const {
  return found.inode != 0 && found.is_same_file(identity_) && (fcntl(descriptor_, F_GETFL) & O_ACCMODE) == O_RDWR;
}

int OwnFile::descriptor() {
  Identity found = identity_of(descriptor_);
  if (!is_ours(found)) {
    found = identity_of(AT_FDCWD, path_.c_str());
    if (found.is_linked && found.is_same_file(identity_)) descriptor_ = open_high(path_, 0, 0);
  }
  if (!found.is_linked || !found.is_same_file(identity_)) fail(ENOENT, path_ + " was deleted");
  return descriptor_;
}

void OwnFile::write_at(std::string_view bytes, uint64_t offset) {
  // Writing past this limit would raise SIGXFSZ and end the program.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes.size() > limit.rlim_cur)
    fail(EFBIG, "cannot write the trace");
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail(errno, "cannot write the trace");
    bytes.remove_prefix(static_cast<size_t>(written));
    offset += static_cast<uint64_t>(written);
  }
}

void OwnFile::move_to(const std::string& path) {
  if (std::rename(path_.c_str(), path.c_str()) != 0) fail(errno, "cannot replace " + path);
  path_ = path;
}

}  // namespace gradblame::trace
