// Finds the line that makes a tensor outlive its step, with its graph. stores.h finds those that run no op.
#pragma once

#include "analyzer/graph/value_graph.h"

namespace gradblame {

// An op that takes up its own result of the step before, and that no loss uses: a running total or mean.
std::optional<Site> find_chain(const ValueGraph& graph, Ordinal step_start);

// The statement that stores the result of the op at `made` on an object; that op's own line if none is seen.
Site find_store(const Process& process, StackId made);

}  // namespace gradblame
