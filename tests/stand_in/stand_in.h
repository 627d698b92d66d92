// What the stand-in's CUDA runtime offers to its kernels and its NCCL.
#pragma once

#include <cstdlib>
#include <functional>
#include <string>

// Read at each use, as a test's process is forked from one that has other settings.
inline long stand_in_setting(const std::string& name, long otherwise) {
  const char* value = std::getenv(("STAND_IN_" + name).c_str());
  return value != nullptr ? std::strtol(value, nullptr, 10) : otherwise;
}

extern "C" {
void* stand_in_readable(const void* address);  // A device's address faults on the host. This is where its bytes are.
bool stand_in_is_capturing();
void stand_in_do(std::function<void()> work);  // At once, or at each replay of the graph that is being captured.
}
