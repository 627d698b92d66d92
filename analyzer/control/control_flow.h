// An `if` dispatches nothing, so the conditions and loops around a call come from its function's outline.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "analyzer/control/dependence.h"
#include "analyzer/stacks/code.h"

namespace gradblame {

using syntax::Statement;

struct Guard {
  enum class Type : uint8_t { Condition, Jump, Loop };  // A Jump is an `if` that continues, breaks or returns.
  Type type = Type::Condition;
  uint32_t line = 0;
  const Statement* header = nullptr;
  Scope scope{};
  Statement::Type ends_with = Statement::Type::Other;  // The last statement of its block.
  bool ends_program = false;

  Dependence dependence() const { return dependence_of(scope, *header, header->condition); }
  bool is_handler() const { return header->type == Statement::Type::Handler; }
};

// The function of one call, as far as its source was embedded.
class ControlFlow {
 public:
  ControlFlow(const Code& code, const Call& call) : scope_{&code, call}, outline_(&code.outline(call.file_id)) {}

  const Statement* statement_at(uint32_t line) const { return outline_->at(line); }
  uint32_t statement_line(uint32_t line) const;  // The first line of the statement that holds `line`.

  // The statement that holds `line` and the later ones of the same function; of very many, the first and the last.
  std::vector<const Statement*> statements_from(uint32_t line) const;
  std::span<const Statement> statements_in(const Guard& block) const;

  // What kept an execution that ran only the lines `ran` from reaching `target`; the likeliest first.
  std::vector<Guard> guards(uint32_t target, std::set<uint32_t> ran) const;

  // Every condition and loop whose outcome bears on whether `target` is reached, in no order.
  std::vector<Guard> deciding(uint32_t target) const;

  Guard guard(const Statement& statement, Guard::Type type) const;
  std::vector<Guard> loops_around(uint32_t line) const;  // Innermost first.
  std::optional<Guard> function_around(uint32_t line) const;
  std::vector<Guard> decorators_of(uint32_t line) const;  // Those of that function.
  std::vector<Guard> jumps_in(const Guard& loop) const;
  std::vector<Guard> exits_in(const Guard& loop) const;  // The conditions that end the program.

  // What may have swallowed an exception on the way to `target`, in one round of a loop or one call of a function.
  // A handler that jumps is shown at its jump.
  std::vector<Guard> handlers_in(const Guard& round, uint32_t target) const;

  std::optional<Guard> handler_around(uint32_t line) const;  // One that does not raise again.

  bool encloses(const Guard& block, uint32_t line) const;
  bool ran_a_side(const Guard& condition, const std::set<uint32_t>& ran) const;  // Of its `if`, `elif` and `else`.
  bool leaves_loop(const Guard& jump) const;

 private:
  const Statement* parent_of(const Statement& statement) const;
  const Statement* next_sibling(const Statement& statement) const;
  const Statement& last_in(const Statement& block) const;
  const Statement& head_of_chain(const Statement& branch) const;
  bool is_jump(const Statement& statement) const;
  bool ran_past_jump(const Statement& jump, uint32_t target, const std::set<uint32_t>& ran) const;
  std::optional<Guard> choice_on(uint32_t line, bool has_run) const;

  Scope scope_;
  const syntax::Outline* outline_;
};

}  // namespace gradblame
