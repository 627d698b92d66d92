// Streams, events, graphs and launches. Work is done at once, and only an event's completion can be made to lag.
#include <utility>

#include "state.h"

using namespace stand_in;

// NOLINTBEGIN(bugprone-reserved-identifier): the runtime's own names.
struct CUevent_st {
  Clock::time_point recorded_at{};
  bool is_captured = false;
};

namespace {

thread_local cudaStream_t configured_stream = nullptr;

cudaError_t launch(cudaStream_t stream) { return count_call(is_captured(stream) ? "captured kernel" : "kernel"); }

}  // namespace

extern "C" {

bool stand_in_is_capturing() { return state().captured_graph != nullptr; }
void stand_in_do(std::function<void()> work) {
  stand_in_is_capturing() ? state().captured_graph->push_back(std::move(work)) : work();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  // Torch tells its own streams from foreign ones by the low bits of this.
  constexpr size_t kAlignment = 64;
  *stream = static_cast<cudaStream_t>(std::aligned_alloc(kAlignment, kAlignment));
  return count_call("stream");
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return count_unsafe_call(__func__); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const std::lock_guard lock(state().mutex);
  if (stand_in_is_capturing() && event->is_captured) state().capturing.insert(stream);
  return count_call(__func__);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return count_call(__func__);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {Clock::now(), is_captured(stream)};
  return count_call("event");
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (const cudaError_t error = count_unsafe_call(__func__, false)) return error;
  const std::chrono::milliseconds lag(stand_in_setting("LAG_MS", 0));
  const bool is_done = event->recorded_at <= state().last_wait || Clock::now() - event->recorded_at >= lag;
  return is_done ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded_at - start->recorded_at).count();
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return count_call(__func__, false);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(capture_mode, *mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const std::lock_guard lock(state().mutex);
  state().capturing = {stream};
  state().captured_graph = new Graph;
  ++state().captures;
  return count_call(__func__);
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  const std::lock_guard lock(state().mutex);
  state().capturing.clear();
  *graph = reinterpret_cast<cudaGraph_t>(std::exchange(state().captured_graph, nullptr));
  return count_call(__func__);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id != nullptr) *id = state().captures;
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(state().captured_graph);
  if (dependencies != nullptr) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  for (const auto& work : *reinterpret_cast<Graph*>(executable)) work();
  return count_call("replay");
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.maxThreadsPerBlock = 1024};
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream);
}

// What nvcc generates for a kernel and for its launch.
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}
void** __cudaRegisterFatBinary(void*) {
  static void* handle = nullptr;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
}
// NOLINTEND(bugprone-reserved-identifier)
