// Compares the models that the ranks gave to DDP. It copies by position, so names, order and shapes must all agree.
#pragma once

#include <optional>

#include "analyzer/model/job.h"

namespace gradblame {

// A rank-divergence finding, if they differ. Its focus names the process whose line is blamed.
std::optional<Finding> find_model_mismatch(const Job& job);

}  // namespace gradblame
