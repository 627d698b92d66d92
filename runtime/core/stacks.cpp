#include "runtime/core/stacks.h"

namespace gradblame::runtime {

trace::FrameId Stacks::intern(Session& session, const trace::Frame& frame, StackTraits traits) {
  auto [entry, is_new] = frames_.try_emplace(frame);
  if (is_new) {
    entry->second = session.writer().define(frame);
    frame_traits_.push_back(traits);
  }
  return entry->second;
}

StackId Stacks::extend(Session& session, StackId caller, trace::FrameId frame, trace::ModuleId module) {
  const trace::StackNode node{caller, frame, module};
  if (const auto known = stacks_.find(node); known != stacks_.end()) return known->second;
  StackTraits traits = frame_traits_[frame];
  if (traits.switches_grad_mode && stack_traits_[caller].leaves_block) traits.leaves_block = true;
  stack_traits_.push_back(traits);
  return stacks_[node] = session.writer().define(node);
}

}  // namespace gradblame::runtime
