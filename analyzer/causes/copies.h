// A copy of a parameter is a leaf of its own, so its gradient never gets back to the original.
#pragma once

#include <map>

#include "analyzer/causes/cuts.h"

namespace gradblame {

// The parameter that a deep copy was made from; kNone if it is no such copy.
ParameterId original_of(const ValueGraph& graph, ParameterId copy);

// Finds parameters that are copied anew after their optimizer has stepped, and whose copies are trained in their
// place, as in meta-learning. A copy that is made only once is a model in its own right.
class RepeatedCopies {
 public:
  explicit RepeatedCopies(const Process& process) : process_(process) {}

  const Cut* cut_of(ParameterId original);  // Null if it is not copied so.

 private:
  const Process& process_;
  std::map<Ordinal, std::map<ParameterId, Cut>> cuts_after_step_;
};

}  // namespace gradblame
