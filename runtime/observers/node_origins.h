// Maps an autograd node to the op that made it, by thread and sequence number.
#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/core/session.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class NodeOrigins {
 public:
  // The nodes that the calling thread made since its last call belong to `op`.
  void claim_new_nodes(Ordinal op) {
    Ring& ring = current_ring();
    const uint64_t end = at::sequence_number::peek();
    if (ring.ops.empty()) ring.first = ring.end = std::min(ring.end, end);
    for (ring.end = std::max(ring.end, end - std::min(end, kCapacity)); ring.end < end; ++ring.end) {
      ring.slot(ring.end) = op;
    }
  }

  // Nodes from before the thread's first recorded op have no known origin.
  void start_thread() {
    Ring& ring = current_ring();
    if (ring.ops.empty()) ring.end = at::sequence_number::peek();
  }

  void reassign(uint64_t sequence, Ordinal op) {
    if (Ring& ring = current_ring(); ring.holds(sequence)) ring.slot(sequence) = op;
  }

  // 0 if the node is older than the recording, or than the last kCapacity nodes of its thread.
  Ordinal op_of(const compat::Node& node) {
    const auto ring = rings_.find(node.thread_id());
    return ring != rings_.end() && ring->second.holds(node.sequence_nr()) ? ring->second.slot(node.sequence_nr()) : 0;
  }

 private:
  static constexpr uint64_t kCapacity = 1U << 20;
  static constexpr size_t kMaxThreads = 256;

  struct Ring {
    std::vector<Ordinal> ops;
    uint64_t first = 0, end = UINT64_MAX;

    bool holds(uint64_t sequence) const {
      return !ops.empty() && sequence >= first && sequence < end && end - sequence <= kCapacity;
    }
    Ordinal& slot(uint64_t sequence) {
      const uint64_t index = (sequence - first) % kCapacity;
      if (index >= ops.size()) ops.resize(index + 1);
      return ops[index];
    }
  };

  Ring& current_ring() {
    const uint64_t thread = at::RecordFunction::currentThreadId();
    if (thread == last_thread_) return *last_ring_;
    // nn.DataParallel starts new threads at every step; ids only grow, so these are long gone.
    if (rings_.size() > 2 * kMaxThreads) {
      std::erase_if(rings_,
                    [&](const auto& ring) { return ring.first > kMaxThreads && ring.first + kMaxThreads < thread; });
    }
    last_thread_ = thread;
    return *(last_ring_ = &rings_[thread]);
  }

  std::unordered_map<uint64_t, Ring> rings_;
  uint64_t last_thread_ = UINT64_MAX;
  Ring* last_ring_ = nullptr;
};

}  // namespace gradblame::runtime
