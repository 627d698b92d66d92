#include "analyzer/control/control_flow.h"

#include <algorithm>
#include <functional>

#include "analyzer/lore/api.h"

namespace gradblame {
namespace {

constexpr ptrdiff_t kStatementsAtEachEnd = 200;

// What speaks for a guard, weightiest first.
struct GuardSupport {
  bool other_side_ran = false, was_tested = false, depends_on_rank = false;

  auto operator<=>(const GuardSupport&) const = default;
};

bool ran_in_body(const Statement& block, const std::set<uint32_t>& ran) {
  const auto next = ran.upper_bound(block.last);
  return next != ran.end() && *next <= block.block_end;
}

bool ends_program(const Statement& statement) {
  return statement.value.call(api::kExiting) != nullptr ||
         (statement.type == Statement::Type::Raise && statement.value.reads_variable({api::kSystemExit}));
}

bool suppresses_errors(const Statement& statement) {
  return statement.type == Statement::Type::With && statement.value.call({api::kSuppress}) != nullptr;
}

}  // namespace

const Statement* ControlFlow::parent_of(const Statement& statement) const {
  if (statement.parent == Statement::kNone || statement.parent == statement.function) return nullptr;
  // A lambda or a comprehension is a function of its own, which starts inside a statement.
  const Statement& parent = (*outline_)[statement.parent];
  return parent.last >= scope_.call.function_line ? &parent : nullptr;
}

const Statement* ControlFlow::next_sibling(const Statement& statement) const {
  const size_t next = outline_->index_of(last_in(statement)) + 1;
  const bool follows =
      next < outline_->statements().size() && (*outline_)[next].previous == outline_->index_of(statement);
  return follows ? &(*outline_)[next] : nullptr;
}

const Statement& ControlFlow::last_in(const Statement& block) const {
  const Statement* last = &block;
  while (last->last_child != Statement::kNone) last = &(*outline_)[last->last_child];
  return *last;
}

// A bare `else` has no condition of its own.
const Statement& ControlFlow::head_of_chain(const Statement& branch) const {
  return branch.type == Statement::Type::Else && branch.previous != Statement::kNone ? (*outline_)[branch.previous]
                                                                                     : branch;
}

Guard ControlFlow::guard(const Statement& statement, Guard::Type type) const {
  const Statement& head = head_of_chain(statement);
  return {type, head.first, &head, scope_, last_in(statement).type};
}

uint32_t ControlFlow::statement_line(uint32_t line) const {
  const Statement* statement = statement_at(line);
  return statement == nullptr ? line : statement->first;
}

std::vector<const Statement*> ControlFlow::statements_from(uint32_t line) const {
  std::vector<const Statement*> found;
  const Statement* first = statement_at(line);
  if (first == nullptr) return found;
  // All of `def size(x): return x.item()` stands on one line.
  if (first->type == Statement::Type::Function && outline_->on_line(line).size() > 1) ++first;
  const std::vector<size_t>& own = outline_->body_of(first->function);
  for (auto index = std::ranges::lower_bound(own, outline_->index_of(*first)); index != own.end(); ++index) {
    if (std::ssize(found) == kStatementsAtEachEnd)
      index = own.end() - std::min(kStatementsAtEachEnd, own.end() - index);
    found.push_back(&(*outline_)[*index]);
  }
  return found;
}

std::span<const Statement> ControlFlow::statements_in(const Guard& block) const {
  return {block.header + 1, &last_in(*block.header) + 1};
}

bool ControlFlow::encloses(const Guard& block, uint32_t line) const {
  const Statement* header = statement_at(block.line);
  return header != nullptr && line >= block.line && line <= header->block_end;
}

bool ControlFlow::ran_a_side(const Guard& condition, const std::set<uint32_t>& ran) const {
  using enum Statement::Type;
  const Statement* side = condition.header;
  while (side->type == ElseIf && side->previous != Statement::kNone) side = &(*outline_)[side->previous];
  while (side->is({If, ElseIf, Else}) && !ran_in_body(*side, ran)) {
    side = next_sibling(*side);
    if (side == nullptr || !side->is({ElseIf, Else})) return false;
  }
  return side->is({If, ElseIf, Else});
}

bool ControlFlow::is_jump(const Statement& statement) const {
  using enum Statement::Type;
  return statement.is_condition() && statement.last_child != Statement::kNone &&
         (*outline_)[statement.last_child].is({Continue, Break, Return});
}

bool ControlFlow::leaves_loop(const Guard& jump) const {
  return jump.type == Guard::Type::Jump && !loops_around(jump.line).empty() &&
         (jump.ends_with == Statement::Type::Break || jump.ends_with == Statement::Type::Return);
}

// A jump was not taken if a line ran that it would have jumped over.
bool ControlFlow::ran_past_jump(const Statement& jump, uint32_t target, const std::set<uint32_t>& ran) const {
  const std::vector<Guard> loops = loops_around(jump.first);
  const bool leaves_function = loops.empty() || last_in(jump).type == Statement::Type::Return;
  const auto next = ran.upper_bound(jump.block_end);
  if (!leaves_function && !encloses(loops[0], target)) return true;
  return next != ran.end() && (leaves_function || encloses(loops[0], *next));
}

// A condition on the call's own line.
std::optional<Guard> ControlFlow::choice_on(uint32_t line, bool has_run) const {
  for (const Statement& statement : outline_->on_line(line)) {
    const bool is_test = statement.type == Statement::Type::If && (has_run || statement.block_end == statement.last);
    if (!is_test && (statement.choice == 0 || statement.is_condition())) continue;
    return Guard{Guard::Type::Condition, is_test ? statement.first : statement.choice, &statement, scope_};
  }
  return std::nullopt;
}

std::vector<Guard> ControlFlow::guards(uint32_t target, std::set<uint32_t> ran) const {
  const std::span<const Statement> on_line = outline_->on_line(target);
  if (on_line.empty()) return {};
  const Statement& goal = on_line[0].is_condition() ? on_line.back() : on_line[0];
  const bool has_run = ran.contains(goal.first);
  if (const std::optional<Guard> choice = choice_on(target, has_run)) return {*choice};
  // The line ran in another round of its loop, so the loop's other lines prove nothing about this round.
  if (const std::vector<Guard> loops = loops_around(target); has_run && !loops.empty()) {
    std::erase_if(ran, [&](uint32_t line) { return encloses(loops[0], line); });
  } else if (has_run) {
    return goal.short_circuits ? std::vector{guard(goal, Guard::Type::Condition)} : std::vector<Guard>();
  }
  std::vector<std::pair<GuardSupport, Guard>> found;
  const auto consider = [&](const Statement& statement, Guard::Type type, bool other_side_ran) {
    const Guard candidate = guard(statement, type);
    found.emplace_back(GuardSupport{other_side_ran, ran.contains(candidate.line), candidate.dependence().on_rank},
                       candidate);
  };
  const std::vector<size_t>& body = outline_->body_of(goal.function);
  for (const Statement* inner = &goal;;) {
    const Statement* parent = parent_of(*inner);
    for (auto index = std::ranges::lower_bound(body, outline_->index_of(*inner)); index != body.begin();) {
      const Statement& earlier = (*outline_)[*--index];
      if (&earlier == parent || earlier.last < scope_.call.function_line) break;
      if (is_jump(earlier) && !ran_past_jump(earlier, target, ran))
        consider(earlier, Guard::Type::Jump, ran_in_body(earlier, ran));
    }
    if (parent == nullptr || ran_in_body(*parent, ran)) break;
    if (parent->is_condition()) consider(*parent, Guard::Type::Condition, ran_in_body(head_of_chain(*parent), ran));
    inner = parent;
  }
  if (goal.short_circuits) consider(goal, Guard::Type::Condition, false);
  std::ranges::stable_sort(found, [](const auto& left, const auto& right) { return left.first > right.first; });
  std::vector<Guard> ranked;
  for (const auto& [support, candidate] : found) {
    if (ranked.empty() || !found[0].first.other_side_ran) ranked.push_back(candidate);
  }
  return ranked;
}

std::vector<Guard> ControlFlow::deciding(uint32_t target) const {
  const Statement* goal = statement_at(target);
  if (goal == nullptr) return {};
  std::vector<Guard> found = loops_around(target);
  for (const Guard& loop : loops_around(target)) {
    std::ranges::copy_if(jumps_in(loop), std::back_inserter(found),
                         [&](const Guard& jump) { return leaves_loop(jump); });
    std::ranges::copy(exits_in(loop), std::back_inserter(found));
  }
  std::ranges::copy(guards(target, {}), std::back_inserter(found));
  // An `elif` is reached only past the conditions before it, and a jump only through those around it.
  for (size_t index = 0; index < found.size(); ++index) {
    const Statement& header = *found[index].header;
    const Statement* before = header.type == Statement::Type::ElseIf && header.previous != Statement::kNone
                                  ? &(*outline_)[header.previous]
                                  : parent_of(header);
    if (before == nullptr || !before->is_condition()) continue;
    Guard outer = found[index];
    outer.header = &head_of_chain(*before);
    outer.line = outer.header->first;
    if (std::ranges::count(found, outer.header, &Guard::header) == 0) found.push_back(outer);
  }
  std::erase_if(found, std::mem_fn(&Guard::is_handler));
  return found;
}

std::vector<Guard> ControlFlow::loops_around(uint32_t line) const {
  std::vector<Guard> loops;
  for (const Statement* statement = statement_at(line); statement != nullptr; statement = parent_of(*statement)) {
    if (statement->is_loop()) loops.push_back(guard(*statement, Guard::Type::Loop));
  }
  return loops;
}

std::optional<Guard> ControlFlow::function_around(uint32_t line) const {
  const Statement* statement = statement_at(line);
  if (statement == nullptr || statement->function == Statement::kNone) return std::nullopt;
  const Statement& function = (*outline_)[statement->function];
  return function.last >= scope_.call.function_line ? std::optional(guard(function, Guard::Type::Condition))
                                                    : std::nullopt;
}

std::vector<Guard> ControlFlow::decorators_of(uint32_t line) const {
  std::vector<Guard> decorators;
  const std::optional<Guard> function = function_around(line);
  for (size_t index = function ? function->header->previous : Statement::kNone;
       index != Statement::kNone && (*outline_)[index].type == Statement::Type::Decorator;
       index = (*outline_)[index].previous)
    decorators.push_back(guard((*outline_)[index], Guard::Type::Condition));
  return decorators;
}

std::vector<Guard> ControlFlow::jumps_in(const Guard& loop) const {
  std::vector<Guard> jumps;
  for (const Statement& statement : statements_in(loop)) {
    if (statement.function == loop.header->function && is_jump(statement))
      jumps.push_back(guard(statement, Guard::Type::Jump));
  }
  return jumps;
}

std::vector<Guard> ControlFlow::exits_in(const Guard& loop) const {
  std::vector<Guard> exits;
  for (const Statement& statement : statements_in(loop)) {
    const Statement* condition = parent_of(statement);
    if (ends_program(statement) && condition != nullptr && condition->is_condition())
      exits.emplace_back(guard(*condition, Guard::Type::Jump)).ends_program = true;
  }
  return exits;
}

std::optional<Guard> ControlFlow::handler_around(uint32_t line) const {
  using enum Statement::Type;
  for (const Statement* block = statement_at(line); block != nullptr; block = parent_of(*block)) {
    if (suppresses_errors(*block)) return guard(*block, Guard::Type::Jump);
    const Statement* next = block->type == Handler ? nullptr : next_sibling(*block);
    if (next != nullptr && next->type == Handler && last_in(*next).type != Raise)
      return guard(*next, Guard::Type::Jump);
  }
  return std::nullopt;
}

std::vector<Guard> ControlFlow::handlers_in(const Guard& round, uint32_t target) const {
  using enum Statement::Type;
  std::vector<Guard> handlers;
  for (const Statement& statement : statements_in(round)) {
    const bool suppresses = suppresses_errors(statement);
    if (!suppresses && statement.type != Handler) continue;
    Guard handler = guard(statement, Guard::Type::Jump);
    const bool jumps = !suppresses && handler.ends_with == (round.type == Guard::Type::Loop ? Continue : Return);
    if (jumps) handler.line = last_in(statement).first;
    if (suppresses ? encloses(handler, target) : jumps || (statement.first > target && handler.ends_with != Raise))
      handlers.push_back(handler);
  }
  return handlers;
}

}  // namespace gradblame
