// Interns frames and stacks. Where the frames come from (Python, native code) is a StackWalker's business.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <vector>

#include "runtime/core/mixing.h"
#include "runtime/core/session.h"

namespace gradblame::runtime {

// What the recorder itself needs to know about the innermost frames of a stack.
struct StackTraits {
  bool switches_grad_mode = false;  // In torch's grad-mode context managers.
  bool leaves_block = false;        // In the __exit__ of one.
  bool in_optimizer = false;        // In one of torch's own optimizers.
  bool in_engine = false;           // In the code of a library that shards and steps by itself.
  bool replicates = false;          // In torch's replicate(), or in what that calls.
};

class Stacks {
 public:
  trace::FrameId intern(Session& session, const trace::Frame& frame, StackTraits traits = {});
  StackId extend(Session& session, StackId caller, trace::FrameId frame, trace::ModuleId module);
  StackId graft(Session& session, StackId base, StackId stack);  // `stack`, as if called from `base`.
  const StackTraits& traits(StackId stack) const { return stack_traits_[stack]; }

 private:
  struct NodeHash {
    size_t operator()(const trace::StackNode& node) const {
      return (((uint64_t{node.caller} << 32) | node.frame) * kMixingFactor) + node.module;
    }
  };

  std::map<trace::Frame, trace::FrameId> frames_;
  ska::flat_hash_map<trace::StackNode, StackId, NodeHash> stacks_;
  ska::flat_hash_map<uint64_t, StackId> grafts_;
  std::vector<trace::StackNode> nodes_{1};
  std::vector<StackTraits> frame_traits_{1}, stack_traits_{1};
};

using StackWalker = StackId (*)(Session&);
inline StackWalker stack_walker = nullptr;

// On a device thread, the stack of the backward() that it works for; elsewhere 0. Null while no backward runs.
inline StackWalker waiting_backward = nullptr;

// For a front end that wants to know which functions lead to collectives. They are still running.
inline void (*after_collective)(Session&, StackId) = nullptr;

inline StackId current_stack(Session& session) {
  const StackId own = stack_walker != nullptr ? stack_walker(session) : 0;
  const StackId base = waiting_backward != nullptr ? waiting_backward(session) : 0;
  return base == 0 ? own : session.table<Stacks>().graft(session, base, own);
}

}  // namespace gradblame::runtime
