#include "runtime/values/cuda_calls.h"

#include "runtime/core/session.h"

namespace gradblame::runtime::cuda {
namespace {

std::atomic<int> open_captures{0};
int (*real_begin_capture)(void*, int) = nullptr;
int (*real_end_capture)(void*, void*) = nullptr;
int (*real_wait_for_device)() = nullptr;
int (*real_wait_for_stream)(void*) = nullptr;

int begin_capture(void* stream, int mode) {
  ++open_captures;
  ++captures_begun;
  const int error = real_begin_capture(stream, mode);
  if (error != 0) --open_captures;
  return error;
}

int end_capture(void* stream, void* graph) {
  const int error = real_end_capture(stream, graph);
  if (open_captures > 0) --open_captures;
  return error;
}

// Only collectives from before the wait are confirmed by it.
template <class Wait>
int record_wait(Wait wait) {
  const bool confirms = has_unconfirmed_collective.exchange(false);
  const int error = wait();
  if (confirms && error == 0) with_session([](Session& session) { session.emit({.kind = Kind::Synchronized}); });
  return error;
}

int wait_for_device() { return record_wait(real_wait_for_device); }

int wait_for_stream(void* stream) {
  return record_wait([stream] { return real_wait_for_stream(stream); });
}

}  // namespace

bool sees_captures() { return real_begin_capture != nullptr; }

bool is_capturing() { return open_captures > 0; }

std::vector<SymbolPatch> patches() {
  return {redirect("cudaStreamBeginCapture", begin_capture, real_begin_capture),
          redirect("cudaStreamEndCapture", end_capture, real_end_capture),
          redirect("cudaDeviceSynchronize", wait_for_device, real_wait_for_device),
          redirect("cudaStreamSynchronize", wait_for_stream, real_wait_for_stream)};
}

}  // namespace gradblame::runtime::cuda
