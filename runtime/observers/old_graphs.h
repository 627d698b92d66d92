// Counts the edges that lead to a parameter from graphs which earlier backwards went through, often while that number
// changes, and else at a steady rate. They are references to its accumulator, so nothing need be held, not even weakly.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "runtime/core/session.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class OldGraphs {
 public:
  static inline std::atomic<bool> is_counting{false};

  // A sample covers a few backwards in a row, which may reach different networks.
  void begin_backward() { is_counting = ++backwards_ + kBackwardsPerSample > next_sample_; }

  void note_node(const compat::Node& node, size_t references) {
    if (compat::leaf_of(node) != nullptr)
      most_ = std::max<uint64_t>(most_, references - std::min(references, own_edges_[&node]));
    for (const auto& edge : node.next_edges()) {
      if (edge.function && compat::leaf_of(*edge.function) != nullptr) ++own_edges_[edge.function.get()];
    }
  }

  void end_backward(Session& session) {
    is_counting = false;
    own_edges_.clear();
    if (backwards_ < next_sample_) return;
    session.emit({.kind = Kind::OldGraphs, .value = most_});
    const bool has_changed = std::exchange(last_, most_) != most_;
    const bool is_soon = has_changed && close_samples_ < kFreeCloseSamples + backwards_ / kLongestInterval;
    close_samples_ += is_soon ? 1 : 0;
    next_sample_ +=
        is_soon ? kShortestInterval : std::clamp(std::bit_floor(next_sample_) / 2, kShortestInterval, kLongestInterval);
    most_ = 0;
  }

 private:
  static constexpr uint64_t kShortestInterval = 6, kLongestInterval = 128, kBackwardsPerSample = 3;
  static constexpr uint64_t kFreeCloseSamples = 64;

  uint64_t backwards_ = 0, next_sample_ = kShortestInterval, close_samples_ = 0, most_ = 0, last_ = 0;
  ska::flat_hash_map<const compat::Node*, size_t> own_edges_;
};

}  // namespace gradblame::runtime
