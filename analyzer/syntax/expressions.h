#pragma once

#include "analyzer/syntax/tree.h"

namespace gradblame::syntax {

// Reads the expressions of one statement.
class ExpressionReader {
 public:
  Expression read(const Node& node) { return read(node, 0); }
  std::vector<Access> targets(const Node& node, int depth = 0);

  Expression conditions;  // Of its conditional expressions, filters and short circuits.
  uint32_t first_choice_row = UINT32_MAX;
  bool short_circuits = false;
  std::vector<Node> lambdas;  // C++'s, whose bodies hold statements.

 private:
  Expression read(const Node& node, int depth);
  void add(const Node& node, Expression& to, int depth);
  void add_call(const Node& node, Expression& to, int depth);
  void note_choice(const Node& node, int depth);
  Access access(const Node& node, Expression& to, int depth);

  int brackets_ = 0;
};

}  // namespace gradblame::syntax
