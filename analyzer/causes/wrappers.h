// What several rules need to know about the wrappers of DDP and FSDP.
#pragma once

#include <set>

#include "analyzer/graph/value_graph.h"

namespace gradblame {

const Wrap* wrap_of(const Process& process, uint32_t reducer);

// The call that enters `module` from outside it, in a stack that passes through it; 0 if it does not.
StackId call_into(const Process& process, StackId stack, ModuleId module);

// The op that made a tensor which left the wrapper's forward by another way than `returned`, and through which
// gradient enters it from `losses`.
NodeId hidden_output(const ValueGraph& graph, const std::vector<NodeId>& losses, ModuleId wrapper,
                     const std::set<TensorId>& returned);

}  // namespace gradblame
