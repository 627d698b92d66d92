// For each op, the way to a loss whose barriers are fewest and look least intended. A way may pass through Python.
#pragma once

#include <vector>

#include "analyzer/graph/value_graph.h"

namespace gradblame {

// One edge of the value graph, with the op that takes it.
struct Hop {
  NodeId node = kNone;
  const ValueEdge* edge = nullptr;
};

class Paths {
 public:
  static constexpr uint32_t kUnreachable = UINT32_MAX;

  Paths(const ValueGraph& graph, const std::vector<NodeId>& losses);

  uint32_t cost(NodeId node) const { return costs_[node]; }
  uint32_t cost(const Hop& hop) const;
  std::vector<Hop> from(Hop hop, size_t most = SIZE_MAX) const;  // Starts with `hop` and ends at a loss.

  // On the way from `hop`: the first that carries no gradient, and the first Function whose inside is hidden.
  Hop first_stop(const Hop& hop) const;
  NodeId first_function(const Hop& hop) const { return ahead_[hop.node].function; }

  // The ops on `path` that stop gradient, in order. Of a no_grad region only its first op, and of a detach that only
  // feeds an exit or a collective only that.
  std::vector<NodeId> barriers_on(const std::vector<Hop>& path) const;

 private:
  struct Ahead {
    NodeId before_stop = kNone, function = kNone;
  };

  void look_ahead(NodeId id);
  uint32_t penalty(const Hop& hop) const;
  bool looks_meant(const Hop& hop) const;

  const ValueGraph& graph_;
  std::vector<uint32_t> costs_;
  std::vector<Hop> next_;
  std::vector<Ahead> ahead_;
};

// The modules and the last ops along a path, for people. The cut is marked after `barrier`.
Trail trail_of(const ValueGraph& graph, const std::vector<Hop>& path, NodeId barrier);

}  // namespace gradblame
