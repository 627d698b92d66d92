// What several diagnoses need to know about DDP, FSDP and the frameworks around them.
#pragma once

#include <set>
#include <string>

#include "analyzer/model/value_graph.h"

namespace gradblame {

const Wrap* wrap_of(const Process& process, uint32_t reducer);

// How to set one of DDP's options in this program's own terms, given where its wrapper was built.
std::string find_unused_setting(const Process& process, StackId wrapped_at, bool value);
std::string broadcast_buffers_setting(const Process& process, StackId wrapped_at);

// The call that enters `module` from outside it, in a stack that passes through it; 0 if it does not.
StackId call_into(const Process& process, StackId stack, ModuleId module);

// The op that made a tensor which left the wrapper's forward by another way than `returned`, and through which
// gradient enters it from `losses`.
NodeId hidden_output(const ValueGraph& graph, const std::vector<NodeId>& losses, ModuleId wrapper,
                     const std::set<TensorId>& returned);

}  // namespace gradblame
