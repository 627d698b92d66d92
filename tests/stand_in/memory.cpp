// A device's memory is a range of addresses that fault, with their bytes a fixed distance above.
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>

#include "state.h"

using namespace stand_in;

namespace {

constexpr size_t kPage = 4096;

char* arena() {
  static char* const base = [] {
    void* made =
        mmap(nullptr, 2 * kDeviceBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(made, kDeviceBytes, PROT_NONE);
    pthread_atfork(nullptr, nullptr, [] { state().sticky_error = cudaErrorInitializationError; });
    return static_cast<char*>(made);
  }();
  return base;
}

bool is_on_device(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena()) < kDeviceBytes;
}

size_t whole_pages(size_t size) { return (size + kPage - 1) / kPage * kPage; }

// Their sizes, by their first address. Under the state's lock.
std::map<const char*, size_t>& pinned() {
  static auto* const ranges = new std::map<const char*, size_t>;
  return *ranges;
}

}  // namespace

extern "C" {

void* stand_in_readable(const void* address) {
  return const_cast<char*>(static_cast<const char*>(address)) + (is_on_device(address) ? kDeviceBytes : 0);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* all) {
  *free = *all = kDeviceBytes;
  return count_call(__func__);
}
cudaError_t cudaMalloc(void** address, size_t size) {
  static std::atomic<size_t> used{0};
  *address = arena() + used.fetch_add(whole_pages(size));
  return used > kDeviceBytes ? cudaErrorMemoryAllocation : count_unsafe_call(__func__);
}
cudaError_t cudaFree(void*) { return count_call(__func__); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  const std::lock_guard lock(state().mutex);
  pinned()[static_cast<char*>(address)] = size;
  return count_call(__func__);
}
cudaError_t cudaHostUnregister(void* address) {
  const std::lock_guard lock(state().mutex);
  pinned().erase(static_cast<char*>(address));
  return count_call(__func__);
}
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  *address = std::aligned_alloc(kPage, whole_pages(size));
  cudaHostRegister(*address, size, flags);
  return count_unsafe_call(__func__);
}
cudaError_t cudaFreeHost(void*) { return count_call(__func__); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const std::lock_guard lock(state().mutex);
  const auto above = pinned().upper_bound(static_cast<const char*>(address));
  const bool is_pinned = above != pinned().begin() && address < std::prev(above)->first + std::prev(above)->second;
  const cudaMemoryType on_host = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  *attributes = {is_on_device(address) ? cudaMemoryTypeDevice : on_host, current_device};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  stand_in_do([=] { std::memmove(stand_in_readable(to), stand_in_readable(from), size); });
  // Where kernels are only counted, what comes back must be finite, not zero and other than the last time.
  static std::atomic<int> copies{0};
  constexpr int kFirstByte = 0x31, kDistinctBytes = 13;
  if (kind == cudaMemcpyDeviceToHost && stand_in_setting("COUNT", 0) != 0)
    std::memset(to, kFirstByte + copies++ % kDistinctBytes, size);
  return count_call("copy");
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return wait_for_device();
}
cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t) {
  stand_in_do([=] { std::memset(stand_in_readable(to), byte, size); });
  return count_call("memset");
}
}
