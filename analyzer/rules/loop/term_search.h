// Searches the forward of one backward for terms of the loss that train nothing.
#pragma once

#include <set>

#include "analyzer/advice/faults/dead_loss_term.h"

namespace gradblame {

inline constexpr size_t kMostTermsTraced = 32;

struct DeadTerms {
  std::vector<DeadTerm> found{};
  size_t suspects = 0;  // Only the first kMostTermsTraced were followed.
};

// `alive` holds the junctions that had only live terms in later steps, as after a warm-up.
DeadTerms search_terms(const Process& process, size_t backward, std::set<StackId>& alive);

}  // namespace gradblame
