// Compares the models that the ranks gave to DDP. It copies by position, so names, order and shapes must all agree.
#pragma once

#include "analyzer/advice/faults/different_models.h"

namespace gradblame {

std::optional<ModelMismatch> find_model_mismatch(const Job& job);

}  // namespace gradblame
