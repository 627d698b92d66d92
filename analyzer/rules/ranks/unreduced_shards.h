// Finds the first step that FSDP had not reduced the gradients for.
#pragma once

#include "analyzer/advice/faults/unsynced_gradients.h"

namespace gradblame {

std::optional<UnreducedShards> find_unreduced_shards(const Process& process);

}  // namespace gradblame
