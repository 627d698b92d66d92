// The state of the stand-in's CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "stand_in.h"

namespace stand_in {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;

inline constexpr size_t kDeviceBytes = 16UL << 30;

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, long> calls;
  std::atomic<int> contexts{0};  // A bit for each device.
  std::atomic<cudaError_t> sticky_error{cudaSuccess};
  Clock::time_point last_wait{};
  Graph* captured_graph = nullptr;
  std::set<cudaStream_t> capturing;
  unsigned long long captures = 0;
};

// Never destroyed, as torch calls the runtime from its own destructors.
inline State& state() {
  static auto* const all = new State;
  return *all;
}

inline thread_local int current_device = 0;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

inline cudaError_t count_call(const char* name, bool needs_context = true) {
  const std::lock_guard lock(state().mutex);
  ++state().calls[name];
  if (needs_context) state().contexts |= 1 << current_device;
  return state().sticky_error;
}

// For the calls that CUDA refuses during a capture.
inline cudaError_t count_unsafe_call(const char* name, bool needs_context = true) {
  if (state().captured_graph == nullptr || capture_mode == cudaStreamCaptureModeRelaxed)
    return count_call(name, needs_context);
  std::fprintf(stderr, "stand-in: %s during a capture\n", name);
  return cudaErrorStreamCaptureUnsupported;
}

inline cudaError_t wait_for_device() {
  state().last_wait = Clock::now();
  return count_unsafe_call("wait");
}

inline bool is_captured(cudaStream_t stream) {
  const std::lock_guard lock(state().mutex);
  return state().capturing.contains(stream);
}

}  // namespace stand_in
