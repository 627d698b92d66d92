// Whether two jobs can be compared, and which step of one is which of the other.
#pragma once

#include "analyzer/compare/rounds.h"

namespace gradblame::compare {

std::vector<std::string> obstacles_between(const Job& first, const Job& second);

// What is added to the second's steps. A run that was resumed without a count finds its place by its weights.
int64_t shift_between(const Job& first, const StoredSteps& first_steps, const Job& second,
                      const StoredSteps& second_steps);

}  // namespace gradblame::compare
