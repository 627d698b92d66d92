// Storing a tensor dispatches no op. So the values that the trace shows to have a graph are followed through the
// statements of a step, to where one goes into something that outlives the step and can grow.
#pragma once

#include "analyzer/graph/value_graph.h"

namespace gradblame {

struct GraphStore {
  Site site;
  bool is_handed_on = false;  // To code that ran no op, and whose source the trace therefore lacks.
  bool is_guess = false;
  std::string variable{};  // If just one variable is stored, and it is the tensor itself.
};

// The likeliest first. The graph spans whole steps, each with a backward and an optimizer's step at these stacks.
std::vector<GraphStore> find_stores(const ValueGraph& graph, StackId backward, StackId step);

}  // namespace gradblame
