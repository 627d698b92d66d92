#include "analyzer/control/decisions.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

namespace gradblame {
namespace {

// One evaluation of a condition or of a loop's header, which may take several jumps.
struct Decision {
  static constexpr uint64_t kPassedBy = 0, kEntered = 1, kFirstOffset = 2;

  Call call;
  const Statement* statement;
  uint64_t outcome;  // Where the alternatives share a line, the offset at which Python went on, plus kFirstOffset.

  bool is_at(const Decision& other) const {
    return statement->first == other.statement->first && same_function(call, other.call);
  }
};
using Decisions = std::vector<Decision>;
using Matters = std::function<bool(const Call&, const Statement&)>;

uint64_t outcome_of(const Statement& statement, const Event& jump) {
  if (statement.block_end == statement.last) return jump.value + Decision::kFirstOffset;
  return jump.subject > statement.last && jump.subject <= statement.block_end ? Decision::kEntered
                                                                              : Decision::kPassedBy;
}

// None at all if one of them was too frequent to be observed to the end.
Decisions decisions_in(const Stretch& stretch, const Matters& matters) {
  const Code& code = stretch.process->code;
  std::unordered_map<StackId, const Statement*> statements;
  Decisions found;
  bool is_whole = true, goes_on = false;
  uint64_t last_offset = 0;
  stretch.process->trace.visit_landmarks_of({Kind::Branch}, [&](Ordinal ordinal, const Event& jump) {
    if (ordinal > stretch.last || (ordinal < stretch.first && !jump.has(flag::kLastOfSite))) return;
    const auto [known, is_new] = statements.try_emplace(jump.stack);
    if (is_new) {
      const Call call = code.call(jump.stack);
      const Statement* statement = code.outline(call.file_id).at(call.line);
      if (statement != nullptr && matters(call, *statement)) known->second = statement;
    }
    const Statement* statement = known->second;
    if (statement == nullptr) return;
    is_whole = is_whole && !jump.has(flag::kLastOfSite);
    const bool has_own_jumps = statement->block_end > statement->last || jump.other > last_offset;
    if (goes_on && has_own_jumps && found.back().statement == statement) found.pop_back();
    found.push_back({code.call(jump.stack), statement, outcome_of(*statement, jump)});
    goes_on = jump.subject >= statement->first && jump.subject <= statement->last;
    last_offset = jump.other;
  });
  return is_whole ? found : Decisions();
}

// The conditions and loops that decide whether a call is made.
class WayTo {
 public:
  WayTo(const Stretch& runner, bool with_libraries)
      : process_(*runner.process), goal_(process_.code.own_calls(runner.destination)) {
    for (const Call& call : goal_) {
      guards_.push_back(call.origin == Origin::User || with_libraries
                            ? ControlFlow(process_.code, call).deciding(call.line)
                            : std::vector<Guard>());
    }
  }

  Decisions decisions(const Stretch& stretch) const {
    const Process& process = *stretch.process;
    return decisions_in(stretch, [&](const Call& call, const Statement& statement) {
      return guard_for(process, call, statement) != nullptr;
    });
  }

  Parting parting_at(const Decision& ours, Parting::Type unless_leaving) const {
    const Guard& guard = *guard_for(process_, ours.call, *ours.statement);
    const bool leaves = guard.type == Guard::Type::Loop || guard.ends_program ||
                        ControlFlow(process_.code, guard.scope.call).leaves_loop(guard);
    Branch branch = branch_from(process_, guard.scope.call, {guard});
    branch.is_observed = true;
    if (ours.outcome <= Decision::kEntered && ours.statement->is_condition())
      branch.held_for_runner = ours.outcome == Decision::kEntered;
    return {.branch = std::move(branch), .type = leaves ? Parting::Type::LeftLoop : unless_leaving};
  }

 private:
  const Guard* guard_for(const Process& process, const Call& call, const Statement& statement) const {
    const Path path = process.code.own_calls(call.stack);
    const size_t depth = path.size() - 1;
    if (!reaches(goal_, path, depth) || process.module(call.module).path != process_.module(goal_[depth].module).path)
      return nullptr;
    const auto guard =
        std::ranges::find_if(guards_[depth], [&](const Guard& each) { return each.header->first == statement.first; });
    return guard == guards_[depth].end() ? nullptr : &*guard;
  }

  const Process& process_;
  Path goal_;
  std::vector<std::vector<Guard>> guards_;
};

bool is_loop(const Decision& decision) { return decision.statement->is_loop(); }

// Ranks that pass over the call for different reasons meet again at the loop's header.
const Decision* first_difference(const Decisions& ours, const Decisions& theirs, bool in_any_round) {
  for (auto our = ours.begin(), their = theirs.begin(); our != ours.end() && their != theirs.end();) {
    if (!our->is_at(*their)) return nullptr;
    if (our->outcome == their->outcome) {
      ++our, ++their;
      continue;
    }
    if (is_loop(*our)) return our->outcome == Decision::kEntered ? &*our : nullptr;
    const auto our_next = std::find_if(our, ours.end(), is_loop),
               their_next = std::find_if(their, theirs.end(), is_loop);
    const bool has_left = their_next == theirs.end() || (our_next != ours.end() && !our_next->is_at(*their_next));
    if (in_any_round || our_next == ours.end() || has_left) return &*our;
    our = our_next, their = their_next;
  }
  return nullptr;
}

Stretch from_the_start(Stretch stretch) {
  stretch.first = 1;
  return stretch;
}

bool are_observed(const Stretch& one, const Stretch& other) {
  return one.process->trace.observed(trace::Observation::Branches) &&
         other.process->trace.observed(trace::Observation::Branches);
}

// The block returns a value, raises, or sets something on an object that the library handed in.
bool answers_library(const Code& code, const Call& call, const Statement& condition) {
  const Call caller = code.own_call(code.caller(call.stack));
  if (call.origin != Origin::User || caller.origin != Origin::Library ||
      code.has_frame(call.stack, FrameRole::DataLoading) || !condition.is_condition())
    return false;
  const ControlFlow flow(code, call);
  const std::optional<Guard> function = flow.function_around(call.line);
  if (!function) return false;
  const std::vector<syntax::Access>& arguments = function->header->targets;
  const auto is_librarys = [&](const syntax::Access& target) {
    const auto argument = std::ranges::find(arguments, target.variable, &syntax::Access::variable);
    return argument != arguments.end() && target.attributes.size() > (argument == arguments.begin() ? 1U : 0U);
  };
  return std::ranges::any_of(flow.statements_in({.header = &condition}), [&](const Statement& each) {
    return each.type == Statement::Type::Raise || each.returns_value || std::ranges::any_of(each.targets, is_librarys);
  });
}

std::optional<Branch> differing_callback(const Stretch& one, const Stretch& other) {
  const auto answers_in = [](const Stretch& stretch) {
    return decisions_in(stretch, std::bind_front(answers_library, std::cref(stretch.process->code)));
  };
  const Decisions ours = answers_in(one), theirs = answers_in(other);
  const Decision* differing = first_difference(ours, theirs, true);
  if (differing == nullptr) return std::nullopt;
  const Process& process = *one.process;
  Branch branch =
      branch_from(process, differing->call,
                  {ControlFlow(process.code, differing->call).guard(*differing->statement, Guard::Type::Jump)});
  branch.is_observed = true;
  return branch;
}

}  // namespace

std::optional<Parting> observed_parting(const Stretch& runner, const Stretch& skipper, bool with_libraries) {
  if (!are_observed(runner, skipper) || runner.destination == 0) return std::nullopt;
  const WayTo way(runner, with_libraries);
  const Decisions ours = way.decisions(runner);
  const Decision* differing = first_difference(ours, way.decisions(skipper), false);
  if (differing == nullptr) return std::nullopt;
  const Parting parting = way.parting_at(*differing, Parting::Type::Branch);
  // A library's functions are not observed from the start.
  if (with_libraries || !is_loop(*differing) || runner.process->has_gaps || skipper.process->has_gaps) return parting;
  // A rank that is a round ahead goes on pairing up, and runs out only later, perhaps of another loop.
  const Decisions all = way.decisions(from_the_start(runner));
  const Decision* earliest = first_difference(all, way.decisions(from_the_start(skipper)), true);
  return earliest != nullptr ? way.parting_at(*earliest, Parting::Type::DroppedRound) : parting;
}

std::optional<Branch> observed_callback(const Stretch& one, const Stretch& other) {
  if (!are_observed(one, other)) return std::nullopt;
  if (std::optional<Branch> branch = differing_callback(one, other)) return branch;
  if (one.process->has_gaps || other.process->has_gaps) return std::nullopt;
  return differing_callback(from_the_start(one), from_the_start(other));
}

}  // namespace gradblame
