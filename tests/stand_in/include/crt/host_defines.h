// The wheels of the CUDA runtime lack the compiler's own headers, such as this one.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
// NOLINTEND(bugprone-reserved-identifier)
#define CUDARTAPI
#define CUDARTAPI_CDECL
