#include "analyzer/model/training_calls.h"

namespace gradblame {

std::set<StackId> training_calls_of(const Process& process) {
  const Code& code = process.code;
  std::set<StackId> stacks, candidates, found;
  for (const Backward& backward : process.backwards.representatives()) stacks.insert(backward.stack);
  for (const auto& [number, optimizer] : process.optimizers) stacks.insert(optimizer.built_at);
  for (const StackId stack : stacks) {
    const std::vector<Call> calls = code.own_calls(stack);
    for (size_t depth = 1; depth < calls.size(); ++depth) {
      if (calls[depth - 1].origin == Origin::User && calls[depth].origin == Origin::Library)
        candidates.insert(calls[depth - 1].stack);
    }
  }
  for (StackId stack = 1; !candidates.empty() && code.native() == nullptr && stack < process.trace.stack_count();
       ++stack) {
    // A checkpoint calls the model inside any backward.
    if (!code.call(stack).is(FrameRole::ModuleCall) || code.has_frame(stack, FrameRole::Engine)) continue;
    for (StackId outer = stack; outer != 0; outer = code.caller(outer)) found.insert(candidates.extract(outer));
  }
  return found;
}

}  // namespace gradblame
