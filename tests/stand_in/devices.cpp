// The devices that the stand-in pretends to have, their errors, and the few calls into the driver.
#include <cstring>

#include "state.h"

using namespace stand_in;

namespace {

constexpr int kNotSupported = 801;

int unsupported() { return kNotSupported; }

template <class Value>
cudaError_t give(Value* place, Value value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

long stand_in_count(const char* name) {
  const std::lock_guard lock(state().mutex);
  return state().calls[name];
}
int stand_in_contexts() { return state().contexts; }
void stand_in_fail_assertion() { state().sticky_error = cudaErrorAssert; }

cudaError_t cudaGetDeviceCount(int* count) { return give(count, static_cast<int>(stand_in_setting("GPUS", 2))); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  if (device >= stand_in_setting("GPUS", 2)) return cudaErrorInvalidDevice;
  state().contexts |= 1 << device;
  return give(&current_device, device);
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }

cudaError_t cudaGetLastError() { return state().sticky_error; }
cudaError_t cudaPeekAtLastError() { return state().sticky_error; }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorAssert ? "device-side assert triggered" : "an error of the stand-in";
}

// An H100's, since they decide into how many launches torch splits its work.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {.name = "stand-in"};
  device->major = 9;
  device->warpSize = 32;
  device->multiProcessorCount = 132;
  device->totalGlobalMem = kDeviceBytes;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->regsPerMultiprocessor = device->regsPerBlock = 65536;
  device->maxGridSize[0] = 2147483647;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->sharedMemPerBlock = 49152;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = 232448;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return give(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -3);
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, (state().contexts >> device) & 1);
}
int cuCtxGetCurrent(void** context) {
  return give<void*>(context, ((state().contexts >> current_device) & 1) != 0 ? &state() : nullptr);
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = reinterpret_cast<void*>(unsupported);
  if (std::strcmp(name, "cuCtxGetCurrent") == 0) *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  if (std::strcmp(name, "cuDevicePrimaryCtxGetState") == 0)
    *function = reinterpret_cast<void*>(cuDevicePrimaryCtxGetState);
  return result != nullptr ? give(result, cudaDriverEntryPointSuccess) : cudaSuccess;
}
}
