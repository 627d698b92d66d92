// Maps an autograd node to the op that made it, by thread and sequence number.
#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "runtime/core/session.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class NodeOrigins {
 public:
  // The nodes that the calling thread made since its last call belong to `op`.
  void claim_new_nodes(Ordinal op, bool is_unread = false) {
    Window& window = current_window();
    const uint64_t end = at::sequence_number::peek();
    if (window.ops.empty()) window.first = std::min(window.first, end);
    if (end > window.end() + kMostNodes) window = {.first = end - kMostNodes};
    while (window.end() < end) window.ops.push_back({op, is_unread});
    const Ordinal horizon = backward_ends_[backwards_ % backward_ends_.size()];
    while (window.ops.size() > kFewestNodes && (window.ops.size() > kMostNodes || window.ops.front().op < horizon)) {
      window.ops.pop_front();
      ++window.first;
    }
  }

  // Nodes from before the thread's first recorded op have no known origin.
  void start_thread() {
    if (Window& window = current_window(); window.ops.empty()) window.first = at::sequence_number::peek();
  }

  // After a stretch in which no op claimed its nodes.
  void forget_all() {
    windows_.clear();
    last_thread_ = UINT64_MAX;
  }

  void end_backward(Ordinal ordinal) { backward_ends_[backwards_++ % backward_ends_.size()] = ordinal; }

  void reassign(uint64_t sequence, Ordinal op) {
    if (Window& window = current_window(); window.holds(sequence)) window.ops[sequence - window.first] = {op, false};
  }

  // The node of an op that has no derivative takes no sequence number, and so is known by its address.
  static bool is_unnumbered(const compat::Node& node) { return node.sequence_nr() == UINT64_MAX; }
  void claim_unnumbered(const compat::Node& node, Ordinal op) {
    if (unnumbered_.size() == kMostUnnumbered) unnumbered_.clear();
    unnumbered_[&node] = op;
  }
  Ordinal op_of_unnumbered(const compat::Node& node) const {
    const auto found = unnumbered_.find(&node);
    return found != unnumbered_.end() ? found->second : 0;
  }

  Ordinal op_on_this_thread(uint64_t sequence) {
    const Window& window = current_window();
    return window.holds(sequence) ? window.ops[sequence - window.first].op : 0;
  }

  // 0 if the node is older than the recording, or has been forgotten.
  Ordinal op_of(const compat::Node& node) const { return origin_of(node).op; }
  Ordinal op_of(uint64_t thread, uint64_t sequence) const { return origin_of(thread, sequence).op; }

  // Whether the values of its op's inputs were left unread, so that those of its gradients are too.
  bool is_unread(const compat::Node& node) const { return origin_of(node).is_unread; }

 private:
  struct Origin {
    Ordinal op : 63 = 0;
    bool is_unread : 1 = false;
  };

  // Between these numbers, a thread remembers the nodes of the last kBackwardsKept backwards.
  static constexpr uint64_t kFewestNodes = 1U << 16, kMostNodes = 1U << 21;
  static constexpr size_t kBackwardsKept = 32, kMaxThreads = 256, kMostUnnumbered = 4096;

  struct Window {
    std::deque<Origin> ops{};
    uint64_t first = UINT64_MAX;

    uint64_t end() const { return first + ops.size(); }
    bool holds(uint64_t sequence) const { return sequence >= first && sequence < end(); }
  };

  Origin origin_of(const compat::Node& node) const { return origin_of(node.thread_id(), node.sequence_nr()); }

  Origin origin_of(uint64_t thread, uint64_t sequence) const {
    const auto found = windows_.find(thread);
    if (found == windows_.end() || !found->second.holds(sequence)) return {};
    return found->second.ops[sequence - found->second.first];
  }

  Window& current_window() {
    const uint64_t thread = at::RecordFunction::currentThreadId();
    if (thread == last_thread_) return *last_window_;
    // nn.DataParallel starts new threads at every step; ids only grow, so these are long gone.
    if (windows_.size() > 2 * kMaxThreads) {
      std::erase_if(windows_,
                    [&](const auto& each) { return each.first > kMaxThreads && each.first + kMaxThreads < thread; });
    }
    last_thread_ = thread;
    return *(last_window_ = &windows_[thread]);
  }

  std::unordered_map<uint64_t, Window> windows_;
  std::unordered_map<const compat::Node*, Ordinal> unnumbered_;
  uint64_t last_thread_ = UINT64_MAX;
  Window* last_window_ = nullptr;
  std::array<Ordinal, kBackwardsKept> backward_ends_{};
  uint64_t backwards_ = 0;
};

}  // namespace gradblame::runtime
