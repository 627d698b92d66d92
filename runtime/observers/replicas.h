// nn.DataParallel runs copies of the parameters, which one Function makes. Its backward gives zeros to a parameter
// whose copies got no gradient.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <atomic>

#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class Replicas {
 public:
  static inline std::atomic<bool> exist{false};

  void note_broadcast(uint64_t sequence);  // The calling thread's node of this number is that Function's.

  // The parameter that an output of `node` is a copy of; null if it is none.
  const c10::TensorImpl* original_of(const compat::Node& node, size_t output) const;

  void note_node(const compat::Node& node, compat::Gradients gradients);
  bool take_only_zeros(const c10::TensorImpl* leaf);  // Whether all that now arrives at it was filled in.
  void end_backward() { got_gradient_.clear(); }

 private:
  static constexpr size_t kBroadcastsKept = 64;

  bool is_broadcast(const compat::Node& node) const;

  std::array<std::pair<uint64_t, uint64_t>, kBroadcastsKept> broadcasts_{};  // By thread and sequence number.
  size_t count_ = 0;
  ska::flat_hash_map<const c10::TensorImpl*, bool> got_gradient_;
};

}  // namespace gradblame::runtime
