// Clipping works only between backward and the step, on unscaled gradients, and by the norm of all of them.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

inline constexpr size_t kStepsOfClippingExamined = 6;

std::vector<Finding> find_idle_clipping(const Process& process);

}  // namespace gradblame
