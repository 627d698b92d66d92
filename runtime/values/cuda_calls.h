// The calls into the CUDA runtime that the recorder must know of: captures of graphs, and waits.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/core/symbol_patch.h"

namespace gradblame::runtime::cuda {

// False for ROCm, whose tensors also count as CUDA's, and for a torch that has the runtime linked in.
bool sees_captures();
bool is_capturing();
inline std::atomic<uint64_t> captures_begun{0};

// Set at a collective on a device, so that the next finished wait is recorded.
inline std::atomic<bool> has_unconfirmed_collective{false};

std::vector<SymbolPatch> patches();

}  // namespace gradblame::runtime::cuda
