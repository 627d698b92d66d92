// For each op, the way to a loss that has the fewest barriers on it.
#pragma once

#include <vector>

#include "analyzer/model/value_graph.h"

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
  std::vector<Hop> from(Hop hop) const;  // Starts with `hop` and ends at a loss.

  // The ops on `path` that stop gradient, in order. Of a no_grad region only its first op.
  std::vector<NodeId> barriers_on(const std::vector<Hop>& path) const;

 private:
  uint32_t toll(const Hop& hop) const;

  const ValueGraph& graph_;
  std::vector<uint32_t> costs_;
  std::vector<Hop> next_;
};

// The modules and the last ops along a path, for people. The cut is marked after `barrier`.
Trail trail_of(const ValueGraph& graph, const std::vector<Hop>& path, NodeId barrier);

}  // namespace gradblame
