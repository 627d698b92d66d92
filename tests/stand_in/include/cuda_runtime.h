// NCCL's header asks for this one, which needs nvcc.
#pragma once

#include <cuda_runtime_api.h>
