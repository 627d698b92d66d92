#include "trace/sink.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "trace/access.h"
#include "trace/codec.h"

namespace gradblame::trace {
namespace {

constexpr size_t kHeadSize = sizeof(FileHeader) + Sink::kTailCapacity;

// Real bytes and not a hole: a store into a mapped hole on a full disk is a SIGBUS.
std::vector<char> empty_head(uint32_t next_block) {
  const FileHeader header{.tail_capacity = Sink::kTailCapacity, .tail_state = uint64_t{next_block} << 32};
  std::vector<char> head(kHeadSize);
  std::memcpy(head.data(), &header, sizeof header);
  return head;
}

// A store into a mapping can fail only as SIGBUS. These file systems need neither a server nor a free block for one.
bool is_safe_to_map(int descriptor) {
  struct statfs system {};
  if (fstatfs(descriptor, &system) != 0) return false;
  const auto type = static_cast<unsigned long>(system.f_type);
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == TMPFS_MAGIC || type == OVERLAYFS_SUPER_MAGIC;
}

std::unique_ptr<OwnFile> create_next_file(const std::string& folder) {
  for (int number = 1;; ++number) {
    try {
      const std::string path = folder + "/process-" + std::to_string(number) + std::string(kExtension);
      return std::make_unique<OwnFile>(path, O_EXCL, kAnyone);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::file_exists) throw;
    }
  }
}

struct stat status_of(OwnFile& file) {
  struct stat status {};
  if (fstat(file.descriptor(), &status) != 0) fail(errno, "cannot examine " + file.path());
  return status;
}

void append_block(OwnFile& file, std::string_view payload, uint64_t& size) {
  const BlockHeader header{static_cast<uint32_t>(payload.size()), checksum(payload)};
  std::string block(reinterpret_cast<const char*>(&header), sizeof header);
  file.write_at(block.append(payload), size);
  size += block.size();
}

void append_extent(OwnFile& from, Sink::Extent extent, OwnFile& to, uint64_t& size) {
  std::vector<char> buffer(1U << 16);
  for (uint64_t position = extent.begin; position < extent.end;) {
    const ssize_t count = pread(from.descriptor(), buffer.data(),
                                std::min<uint64_t>(buffer.size(), extent.end - position), static_cast<off_t>(position));
    if (count <= 0) fail(count < 0 ? errno : EIO, "cannot shorten the trace");
    to.write_at({buffer.data(), static_cast<size_t>(count)}, size);
    position += static_cast<uint64_t>(count);
    size += static_cast<uint64_t>(count);
  }
}

}  // namespace

Sink::Sink(const std::string& folder, bool use_mapping)
    : use_mapping_(use_mapping), file_(create_next_file(folder)), size_(kHeadSize) {
  file_->write_at({empty_head(0).data(), kHeadSize}, 0);
  map_head();
}

Sink::~Sink() { unmap_head(); }

void Sink::map_head() {
  void* mapping = use_mapping_ && is_safe_to_map(file_->descriptor())
                      ? mmap(nullptr, kHeadSize, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor(), 0)
                      : MAP_FAILED;
  unmap_head();
  if (mapping == MAP_FAILED) unmapped_head_ = empty_head(next_block_);
  head_ = mapping == MAP_FAILED ? unmapped_head_.data() : static_cast<char*>(mapping);
}

void Sink::unmap_head() noexcept {
  if (head_ != nullptr && unmapped_head_.empty()) munmap(head_, kHeadSize);
  unmapped_head_.clear();
}

void Sink::commit(uint32_t bytes) {
  if (committed_ == 0) tail_checksum_ = empty_tail_checksum(next_block_);
  tail_checksum_ = checksum({tail() + committed_, bytes - committed_}, tail_checksum_);
  committed_ = bytes;
  __atomic_store_n(&header().tail_check, (uint64_t{tail_checksum_} << 32) | bytes, __ATOMIC_RELEASE);
  __atomic_store_n(&header().tail_state, (uint64_t{next_block_} << 32) | bytes, __ATOMIC_RELEASE);
}

void Sink::flush() {
  if (unmapped_head_.empty()) return;
  file_->write_at({tail() + flushed_, committed_ - flushed_}, sizeof(FileHeader) + flushed_);
  file_->write_at({head_, sizeof(FileHeader)}, 0);
  flushed_ = committed_;
}

void Sink::publish(std::string_view payload) {
  append_block(*file_, payload, size_);
  ++next_block_;
  flushed_ = committed_ = 0;
  commit(0);
  flush();
}

void Sink::rewrite(const std::vector<Piece>& pieces) {
  auto draft = std::make_unique<OwnFile>(path() + ".part", O_TRUNC, status_of(*file_).st_mode & kAnyone);
  uint64_t size = kHeadSize;
  try {
    draft->write_at({empty_head(next_block_).data(), kHeadSize}, 0);
    for (const Piece& piece : pieces) {
      if (const auto* extent = std::get_if<Extent>(&piece)) {
        append_extent(*file_, *extent, *draft, size);
      } else {
        append_block(*draft, std::get<std::string_view>(piece), size);
      }
    }
    draft->move_to(path());
  } catch (...) {
    unlink(draft->path().c_str());
    throw;
  }
  file_ = std::move(draft);
  size_ = size;
  map_head();
}

// A file system without modes refuses, and shows every file to the same people.
void Sink::hide_like(const std::string& source) {
  const struct stat status = status_of(*file_);
  const mode_t mode = status.st_mode & mode_for_quoting(source, path(), status.st_gid);
  if (mode != (status.st_mode & kAnyone)) fchmod(file_->descriptor(), mode);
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
