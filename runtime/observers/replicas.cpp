#include "runtime/observers/replicas.h"

#include <algorithm>

namespace gradblame::runtime {

void Replicas::note_broadcast(uint64_t sequence) {
  broadcasts_[count_++ % broadcasts_.size()] = {at::RecordFunction::currentThreadId(), sequence};
  exist = true;
}

bool Replicas::is_broadcast(const compat::Node& node) const {
  return !compat::is_builtin(node) && node.num_outputs() > 0 &&
         std::ranges::count(broadcasts_, std::pair(node.thread_id(), node.sequence_nr())) > 0;
}

// The outputs are all the parameters for one device, then all for the next.
const c10::TensorImpl* Replicas::original_of(const compat::Node& node, size_t output) const {
  const compat::Node* next = is_broadcast(node) ? node.next_edge(output % node.num_outputs()).function.get() : nullptr;
  return next != nullptr ? compat::leaf_of(*next) : nullptr;
}

void Replicas::note_node(const compat::Node& node, compat::Gradients gradients) {
  const bool fills_in = is_broadcast(node);
  for (size_t index = 0; index < node.num_outputs(); ++index) {
    const compat::Node* next = node.next_edge(index).function.get();
    const c10::TensorImpl* leaf = next != nullptr ? compat::leaf_of(*next) : nullptr;
    if (leaf == nullptr) continue;
    bool is_real = !fills_in;
    for (size_t copy = index; copy < gradients.size() && !is_real; copy += node.num_outputs())
      is_real = gradients[copy] != nullptr;
    got_gradient_[leaf] |= is_real;
  }
}

bool Replicas::take_only_zeros(const c10::TensorImpl* leaf) {
  const auto known = got_gradient_.find(leaf);
  if (known == got_gradient_.end()) return false;
  const bool only_zeros = !known->second;
  got_gradient_.erase(known);
  return only_zeros;
}

}  // namespace gradblame::runtime
