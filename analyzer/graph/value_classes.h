// Which results and operands in a value graph were NaN, Inf or all zero. Classes are Operand's flags.
#pragma once

#include <unordered_set>

#include "analyzer/graph/value_graph.h"

namespace gradblame {

class ValueClasses {
 public:
  explicit ValueClasses(const ValueGraph& graph);

  bool has_any() const { return !unusual_.empty(); }
  uint16_t of_result(NodeId node) const;
  uint16_t of_input(NodeId node, const ValueEdge& edge) const;  // Known only where the result is unusual.

  // On a device, most steps leave out the ops that seldom make a NaN.
  bool is_unread(NodeId node) const;
  bool are_inputs_unread(NodeId node) const;

  // A view, a collective or a Function, whose results are not read; or a write, which may leave the rest as it was.
  bool hands_on(NodeId node) const;

  // The edge through which the values first came, behind all views of them and writes into them.
  const ValueEdge& source_of(const ValueEdge& edge) const;
  ParameterId parameter_written_by(NodeId node) const;  // Also through `.data`; kNone if there is none.

 private:
  const ValueGraph& graph_;
  std::unordered_map<Ordinal, Event> unusual_;
  std::unordered_set<Ordinal> aliasing_;
};

}  // namespace gradblame
