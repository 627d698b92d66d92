#include "trace/sink.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <system_error>

#include "trace/codec.h"

namespace gradblame::trace {
namespace {

constexpr size_t kHeadSize = sizeof(FileHeader) + Sink::kTailCapacity;

[[noreturn]] void fail(int code, const std::string& what) {
  throw std::system_error(code, std::generic_category(), what);
}

void write_at(int descriptor, std::string_view bytes, uint64_t offset) {
  // Writing past this limit would raise SIGXFSZ and end the program.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes.size() > limit.rlim_cur) {
    fail(EFBIG, "cannot write the trace");
  }
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail(errno, "cannot write the trace");
    bytes.remove_prefix(static_cast<size_t>(written));
    offset += static_cast<uint64_t>(written);
  }
}

// Real bytes and not a hole: a store into a mapped hole on a full disk is a SIGBUS.
std::vector<char> empty_head(uint32_t next_block) {
  const FileHeader header{.tail_capacity = Sink::kTailCapacity, .tail_state = uint64_t{next_block} << 32};
  std::vector<char> head(kHeadSize);
  std::memcpy(head.data(), &header, sizeof header);
  return head;
}

// Readers test this lock to tell a live process from a dead one.
void announce_life(int descriptor) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = off_t{1} << 62;  // Far from the data, for file systems whose locks are mandatory.
  lock.l_len = 1;
  fcntl(descriptor, F_SETLK, &lock);
}

void copy_extent(int from, Sink::Extent extent, int to, uint64_t& offset) {
  std::vector<char> buffer(1U << 16);
  for (uint64_t position = extent.begin; position < extent.end;) {
    const ssize_t count = pread(from, buffer.data(), std::min<uint64_t>(buffer.size(), extent.end - position),
                                static_cast<off_t>(position));
    if (count <= 0) fail(count < 0 ? errno : EIO, "cannot shorten the trace");
    write_at(to, {buffer.data(), static_cast<size_t>(count)}, offset);
    position += static_cast<uint64_t>(count);
    offset += static_cast<uint64_t>(count);
  }
}

}  // namespace

Sink::Sink(const std::string& folder, bool use_mapping) : use_mapping_(use_mapping), size_(kHeadSize) {
  int descriptor = -1;
  for (int number = 1; descriptor < 0; ++number) {
    path_ = folder + "/process-" + std::to_string(number) + std::string(kExtension);
    descriptor = open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0 && errno != EEXIST) fail(errno, "cannot create " + path_);
  }
  try {
    announce_life(descriptor);
    write_at(descriptor, {empty_head(0).data(), kHeadSize}, 0);
  } catch (...) {
    close(descriptor);
    throw;
  }
  adopt(descriptor);
}

Sink::~Sink() { release(); }

void Sink::adopt(int descriptor) {
  descriptor_ = descriptor;
  void* mapping =
      use_mapping_ ? mmap(nullptr, kHeadSize, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  if (mapping == MAP_FAILED) unmapped_head_ = empty_head(next_block_);
  head_ = mapping == MAP_FAILED ? unmapped_head_.data() : static_cast<char*>(mapping);
}

void Sink::release() noexcept {
  if (unmapped_head_.empty()) munmap(head_, kHeadSize);
  unmapped_head_.clear();
  close(descriptor_);
}

void Sink::commit(uint32_t bytes) {
  committed_ = bytes;
  __atomic_store_n(&header().tail_state, (uint64_t{next_block_} << 32) | bytes, __ATOMIC_RELEASE);
}

void Sink::flush() {
  if (unmapped_head_.empty()) return;
  write_at(descriptor_, {tail() + flushed_, committed_ - flushed_}, sizeof(FileHeader) + flushed_);
  write_at(descriptor_, {head_, sizeof(FileHeader)}, 0);
  flushed_ = committed_;
}

void Sink::publish(std::string_view payload) {
  struct stat status {};
  if (fstat(descriptor_, &status) == 0 && status.st_nlink == 0) fail(ENOENT, path_ + " was deleted");
  const BlockHeader header{static_cast<uint32_t>(payload.size()), checksum(payload)};
  std::string block(reinterpret_cast<const char*>(&header), sizeof header);
  block += payload;
  write_at(descriptor_, block, size_);
  size_ += block.size();
  ++next_block_;
  flushed_ = 0;
  commit(0);
  flush();
}

void Sink::keep_only(const std::vector<Extent>& extents) {
  const std::string draft = path_ + ".part";
  const int descriptor = open(draft.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) fail(errno, "cannot create " + draft);
  uint64_t size = kHeadSize;
  try {
    announce_life(descriptor);
    write_at(descriptor, {empty_head(next_block_).data(), kHeadSize}, 0);
    for (const Extent& extent : extents) copy_extent(descriptor_, extent, descriptor, size);
    if (rename(draft.c_str(), path_.c_str()) != 0) fail(errno, "cannot replace " + path_);
  } catch (...) {
    close(descriptor);
    unlink(draft.c_str());
    throw;
  }
  release();
  adopt(descriptor);
  size_ = size;
}

void Sink::note_stop(std::string_view reason) noexcept {
  auto& field = header().stop_reason;
  reason.copy(field.data(), field.size() - 1);
  try {
    flush();
  } catch (const std::exception&) {
    // The failure that is being noted may be this very one.
  }
}

}  // namespace gradblame::trace
