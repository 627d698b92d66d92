#include "runtime/values/residency.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace gradblame::runtime {

// mincore() would tell of the machine's page cache, and not of this process.
bool is_mostly_resident(const void* first, size_t bytes) {
  constexpr uint64_t kPresent = 1ULL << 63;
  static const auto page_size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto address = reinterpret_cast<uintptr_t>(first);
  const size_t first_page = address / page_size, pages = (address + bytes - 1) / page_size + 1 - first_page;
  const int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (table < 0) return false;
  std::array<uint64_t, 512> entries{};
  size_t present = 0;
  for (size_t done = 0; done < pages && 2 * present < pages; done += entries.size()) {
    const size_t count = std::min(entries.size(), pages - done), size = sizeof(entries[0]);
    if (pread(table, entries.data(), count * size, static_cast<off_t>((first_page + done) * size)) <= 0) break;
    for (size_t index = 0; index < count; ++index) present += (entries[index] & kPresent) != 0 ? 1 : 0;
  }
  close(table);
  return 2 * present >= pages;
}

}  // namespace gradblame::runtime
