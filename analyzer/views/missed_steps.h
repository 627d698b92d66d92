// The steps in which a parameter got no gradient, and how those of two runs differ.
#pragma once

#include <set>

#include "analyzer/views/parameter_table.h"

namespace gradblame {

// The steps that were recorded whole.
std::set<uint64_t> whole_steps_of(const Job& job);

// By entry of the table: for each of `steps`, whether a backward of any rank reached it.
std::vector<std::vector<bool>> reached_in(const Job& job, const ParameterTable& table,
                                          const std::vector<uint64_t>& steps);

// "gets no gradient from step 5 on". Empty unless it pauses in a way that `other` does not. A layer that is chosen by
// chance pauses in both runs, so only a longer pause at the start or the end tells them apart.
std::string pause_unlike(const std::vector<bool>& own, const std::vector<bool>& other,
                         const std::vector<uint64_t>& steps);

}  // namespace gradblame
