// Where values without a gradient enter a loss as terms of their own, and not as targets, weights or normalisers.
//
// A target or a weight is there to change the gradient of what it meets. So a value is surely a term if the gradient
// does not depend on it: it is a summand, and all above is linear. Under a curved op, such as a logsumexp or a product,
// it is a term if it is the peer of one: each side was reduced on its own, and they are not compared or divided.
#pragma once

#include "analyzer/graph/value_graph.h"

namespace gradblame {

enum class TermEntry : uint8_t { Summand, Peer, Factor };

struct ConstantTerm {
  NodeId node = kNone;
  TermEntry entry = TermEntry::Summand;
};

// An op that can bring terms together.
struct Junction {
  NodeId node = kNone;
  std::vector<ConstantTerm> constants{};  // Its operands that are terms, and carry no gradient.
  bool is_linear = false;                 // All between it and the loss is.
  bool is_elementwise = false;            // It adds, and a mean or a sum is taken of its result.
  bool is_whole = false;                  // Several terms meet, and none that was made from parameters is constant.
};

// From the loss of this backward downwards.
std::vector<Junction> junctions_of(const ValueGraph& graph, NodeId backward);

// By node, whether a trainable parameter's values went into it, by any way.
std::vector<bool> computed_from_parameters(const ValueGraph& graph);

}  // namespace gradblame
