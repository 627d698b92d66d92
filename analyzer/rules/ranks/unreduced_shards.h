// FSDP keeps a gradient that it has not reduced to itself, so a step that follows does not apply it.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

std::optional<Finding> find_unreduced_shards(const Process& process);

}  // namespace gradblame
