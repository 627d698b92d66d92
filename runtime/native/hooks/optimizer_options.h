// What torch's own optimizers keep beside their parameters.
#pragma once

#include <torch/optim/optimizer.h>

namespace gradblame::runtime::native {

std::string settings_of(const torch::optim::Optimizer& optimizer);  // As FinishedStep has them.
std::optional<int64_t> own_count_of(const torch::optim::Optimizer& optimizer);

}  // namespace gradblame::runtime::native
