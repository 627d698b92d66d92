// Follows each NaN and Inf in a value graph from where it began.
#pragma once

#include "analyzer/graph/value_classes.h"

namespace gradblame {

struct NonFiniteOrigin {
  // Of several that meet in one op, the first of these is the likeliest cause.
  enum class Type : uint8_t {
    Op,         // `node` made it of finite numbers.
    Parameter,  // From here on, `node` is the first to read it.
    Gradient,
    Uninitialised,  // `mask` allocated it.
    Outside,        // No op of this graph made `tensor`.
    Received,       // From another rank.
    Unread,         // `node` is the first to show it, after ops whose values were not read.
    Constant,       // `node` fills it in, as for a mask.
  };

  Type type = Type::Op;
  NodeId node = kNone;
  uint16_t classes = 0;
  TensorId tensor = 0;
  ParameterId parameter = kNone;
  NodeId mask = kNone;    // What brought in the intended Inf that `node` made a NaN of.
  NodeId turned = kNone;  // What made a NaN of its Inf.
  bool met_weights = false;
  bool is_certain = true;  // Else a later write may have replaced it.
};

class NonFiniteOrigins {
 public:
  explicit NonFiniteOrigins(ValueGraph graph);
  NonFiniteOrigins(const NonFiniteOrigins&) = delete;
  NonFiniteOrigins& operator=(const NonFiniteOrigins&) = delete;

  const ValueGraph& graph() const { return graph_; }
  const ValueClasses& classes() const { return classes_; }

  const NonFiniteOrigin* of_result(NodeId node) const;  // Null if it is finite.
  std::optional<NonFiniteOrigin> of_inputs(NodeId node) const;

 private:
  void follow(NodeId node);
  NonFiniteOrigin explain_result(NodeId node, uint16_t result) const;
  bool comes_unread(const ValueEdge& edge) const;
  std::optional<NonFiniteOrigin> through(NodeId node, const ValueEdge& edge) const;
  std::optional<NonFiniteOrigin> from_outside(NodeId node, const ValueEdge& edge, uint16_t classes) const;

  ValueGraph graph_;
  ValueClasses classes_;
  std::vector<bool> unread_;  // By node: its result is that of an op that was not read, or a view of one.
  std::unordered_map<NodeId, NonFiniteOrigin> origins_;
  std::unordered_map<ParameterId, NonFiniteOrigin> written_;
};

}  // namespace gradblame
