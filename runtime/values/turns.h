// Follows a gradient that is zero or not finite from the node that made it so.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "runtime/observers/light.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::values {

// Until something unusual turns up in a backward, what a node takes in is known from the nodes before it.
inline std::atomic<bool> reads_inputs{false}, has_non_finite{false}, sees_results{false};
inline std::atomic<bool> gets_from_functions{false};  // A custom Function has handed a gradient straight to a leaf.

inline void raise_doubt(Session& session) {
  session.table<Doubts>().raise();
  session.table<Light>().note_trouble();
  session.table<Coverage>().ask_for_full();
}

// The op whose derivative turned a gradient, and the type that it did so in.
struct Turn {
  Ordinal op = 0;
  uint16_t format = 0;
  bool is_only_first_seen = false;  // It came to that op so, from derivatives that were not read.
  const void* receiver = nullptr;   // Of a custom Function's own result: the node that it went to first.
};

// Nodes are only compared, as they may be gone when their readings arrive.
struct ReadNode {
  const void* address;
  Ordinal op;
  bool is_builtin, are_inputs_read;
  std::vector<const void*> receivers;
};

// Follows the readings, so on a device it lags behind the backward.
class Turns {
 public:
  void begin_backward(Ordinal call, bool is_selective) {
    call_ = call;
    is_selective_ = is_selective;
    non_finite_ = {};
    zero_ = {};
  }

  // `readings` are the node's inputs, and then one for each of its receivers.
  void note(const ReadNode& node, const Readings& readings) {
    const auto inputs = std::span(readings).first(readings.size() - node.receivers.size());
    for (size_t index = 0; index < node.receivers.size(); ++index) {
      const Reading& output = readings[inputs.size() + index];
      if (!output.is_known() && is_selective_) note_inner(node, inputs, node.receivers[index]);
      if (!output.is_non_finite() && (!output.is_zero() || is_selective_)) continue;
      Trail& trail = trail_of(output);
      const bool came_so = output.is_zero() ? !inputs.empty() && std::ranges::all_of(inputs, &Reading::is_zero)
                                            : came_non_finite(node, inputs);
      // A reentrant checkpoint hands on what a backward of its own made.
      const bool is_from_inside = !node.is_builtin && trail.latest.op > call_;
      if (!came_so && !is_from_inside) {
        const bool is_unsure = is_selective_ && !std::ranges::all_of(inputs, &Reading::is_known);
        trail.latest = {node.op, output.format(), is_unsure, node.is_builtin ? nullptr : node.receivers[index]};
      }
      trail.turns.emplace(node.receivers[index], came_so ? turn_on_way_through(node, output) : trail.latest);
    }
  }

  void pass_on(const UnreadEdges& edges) {
    auto& turns = non_finite_.turns;
    for (size_t index = 0; index < edges.size() && !turns.empty(); ++index) {
      if (const auto found = turns.find(edges[index].first); found != turns.end())
        turns.emplace(edges[index].second, Turn(found->second));
    }
  }

  // Where every node is read, a gradient without a trail was turned by the sum of two, or by a hook.
  Turn turn_before(const void* node, const Reading& gradient) {
    const Trail& trail = trail_of(gradient);
    const auto found = trail.turns.find(node);
    return found != trail.turns.end() ? found->second : is_selective_ ? Turn{} : trail.latest;
  }

  Ordinal last_non_finite(Ordinal call) const { return call == call_ ? non_finite_.latest.op : 0; }

 private:
  struct Trail {
    ska::flat_hash_map<const void*, Turn> turns{};  // By the node that receives the gradient.
    Turn latest{};
  };

  Trail& trail_of(const Reading& gradient) { return gradient.is_zero() ? zero_ : non_finite_; }

  bool came_non_finite(const ReadNode& node, std::span<const Reading> inputs) const {
    const bool is_known = node.are_inputs_read && std::ranges::all_of(inputs, &Reading::is_known);
    return std::ranges::any_of(inputs, &Reading::is_non_finite) ||
           (is_selective_ && !is_known && non_finite_.turns.count(node.address) != 0);
  }

  Turn turn_on_way_through(const ReadNode& node, const Reading& gradient) {
    const Turn turn = turn_before(node.address, gradient);
    return turn.op == 0 && is_selective_ ? Turn{node.op, gradient.format(), true} : turn;
  }

  // A result that was not read is as good or bad as what came in.
  void note_inner(const ReadNode& node, std::span<const Reading> inputs, const void* receiver) {
    if (came_non_finite(node, inputs)) non_finite_.turns.emplace(receiver, turn_on_way_through(node, Reading()));
  }

  Ordinal call_ = 0;
  bool is_selective_ = false;
  Trail non_finite_, zero_;
};

}  // namespace gradblame::runtime::values
