#include "analyzer/blame/parting.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>

#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr Ordinal kLongestStretch = 2'000'000;

using Rounds = std::vector<std::set<uint32_t>>;

bool same_function(const Call& left, const Call& right) {
  return left.function == right.function && left.function_line == right.function_line;
}

// The stacks that a rank went through, without torch's frames.
class Route {
 public:
  explicit Route(const Stretch& stretch)
      : process(*stretch.process), goal(process.code.own_calls(stretch.destination)) {
    const Ordinal first = std::max(stretch.first, stretch.last > kLongestStretch ? stretch.last - kLongestStretch : 1);
    process.trace.visit(first, stretch.last, [&](Ordinal, const Event& event) {
      const bool is_work = event.kind == Kind::Op || event.kind == Kind::Collective ||
                           event.kind == Kind::BackwardBegin || event.kind == Kind::Step;
      if (!is_work || event.stack == 0) return;
      const auto [known, is_new] = calls_.try_emplace(event.stack);
      if (is_new) known->second = process.code.own_calls(event.stack);
      if (visited_.empty() || visited_.back() != &known->second) visited_.push_back(&known->second);
    });
  }

  // The statements that ran in the function of `path[depth]`, called along `path`, split where control went back
  // to an earlier line of a loop around `path[depth]`, or into the function anew.
  Rounds rounds(const std::vector<Call>& path, size_t depth, const ControlFlow& flow) const {
    Rounds found;
    uint32_t previous = 0;
    for (const std::vector<Call>* calls : visited_) {
      const auto same_line = [](const Call& left, const Call& right) {
        return same_function(left, right) && left.line == right.line;
      };
      if (calls->size() <= depth || !same_function((*calls)[depth], path[depth]) ||
          !std::equal(path.begin(), path.begin() + static_cast<long>(depth), calls->begin(), same_line))
        continue;
      const uint32_t line = flow.statement_line((*calls)[depth].line);
      if (found.empty() || (line < previous && goes_round(flow, previous, line, path[depth].line)))
        found.emplace_back();
      found.back().insert(previous = line);
    }
    return found;
  }

  const Process& process;
  std::vector<Call> goal;  // Outermost first.

 private:
  static bool goes_round(const ControlFlow& flow, uint32_t from, uint32_t to, uint32_t target) {
    // Leaving a `with` block runs its first line again.
    if (flow.statement_text(to).starts_with("with ")) return false;
    for (const Guard& loop : flow.loops_around(to)) {
      if (flow.encloses(loop, from)) return flow.encloses(loop, target);
    }
    return true;
  }

  std::unordered_map<StackId, std::vector<Call>> calls_;
  std::vector<const std::vector<Call>*> visited_;
};

size_t shared_depth(const Route& one, const Route& other) {
  const auto same_place = [&](const Call& left, const Call& right) {
    return same_function(left, right) && left.line == right.line &&
           one.process.module(left.module).path == other.process.module(right.module).path;
  };
  return static_cast<size_t>(
      std::mismatch(one.goal.begin(), one.goal.end(), other.goal.begin(), other.goal.end(), same_place).first -
      one.goal.begin());
}

// A loop whose bounds are the same everywhere cannot be uneven by itself.
bool has_fixed_length(const Guard& loop) {
  const size_t range = loop.text.find(" in range(");
  return range != std::string::npos && !depends_on_rank(loop) && !contains(loop.text, "len(") &&
         std::none_of(loop.text.begin() + static_cast<long>(range) + 10, loop.text.end(),
                      [](char letter) { return std::islower(static_cast<unsigned char>(letter)) != 0; });
}

Branch uneven_loop(const Route& taker, size_t depth, const ControlFlow& flow, const Guard& loop) {
  std::vector<Guard> guards = flow.jumps_in(loop);
  for (const Guard& guard : flow.guards(taker.goal[depth].line, {})) {
    if (guard.type == Guard::Type::Condition && flow.encloses(loop, guard.line)) guards.push_back(guard);
  }
  std::stable_partition(guards.begin(), guards.end(), depends_on_rank);
  const bool jump_is_likelier =
      !guards.empty() && !depends_on_rank(loop) &&
      (depends_on_rank(guards[0]) || has_fixed_length(loop) || loop.text.starts_with("while True"));
  guards.insert(jump_is_likelier ? guards.end() : guards.begin(), loop);
  if (jump_is_likelier) guards.pop_back();
  Branch branch = branch_from(taker.process, taker.goal[depth], guards);
  branch.guard->type = Guard::Type::Loop;
  return branch;
}

// The taker began another round of a loop that the skipper has left.
std::optional<Branch> extra_round(const Route& taker, const Route& skipper, size_t shared) {
  bool went_round = false;
  for (size_t depth = taker.goal.size(); depth-- > 0;) {
    const ControlFlow flow(taker.process.code, taker.goal[depth]);
    const Rounds ours = taker.rounds(taker.goal, depth, flow), theirs = skipper.rounds(taker.goal, depth, flow);
    went_round = went_round || (!theirs.empty() && ours.size() > theirs.size());
    const std::vector<Guard> loops = flow.loops_around(taker.goal[depth].line);
    if (!went_round || loops.empty()) continue;
    const bool skipper_is_inside = depth <= shared && depth < skipper.goal.size() &&
                                   same_function(skipper.goal[depth], taker.goal[depth]) &&
                                   flow.encloses(loops[0], skipper.goal[depth].line);
    if (skipper_is_inside) return std::nullopt;
    return uneven_loop(taker, depth, flow, loops[0]);
  }
  return std::nullopt;
}

// The guard, in the deepest function that both were in, of the call that the skipper passed over.
Branch passed_over(const Route& taker, const Route& skipper, size_t shared) {
  for (size_t depth = taker.goal.size(); depth-- > std::min(shared, taker.goal.size() - 1);) {
    const ControlFlow flow(taker.process.code, taker.goal[depth]);
    const Rounds ours = taker.rounds(taker.goal, depth, flow), theirs = skipper.rounds(taker.goal, depth, flow);
    if (theirs.empty() && depth > shared) continue;
    const std::set<uint32_t> ran =
        theirs.empty() ? std::set<uint32_t>() : theirs[std::min(std::max<size_t>(ours.size(), 1), theirs.size()) - 1];
    const std::vector<Guard> guards = flow.guards(taker.goal[depth].line, ran);
    if (!guards.empty()) return branch_from(taker.process, taker.goal[depth], guards);
  }
  // A function that returns before its first op leaves no line behind.
  for (size_t depth = shared + 1; depth < taker.goal.size(); ++depth) {
    const ControlFlow flow(taker.process.code, taker.goal[depth]);
    const std::vector<Guard> guards = flow.guards(taker.goal[depth].line, {});
    if (!guards.empty() && depends_on_rank(guards[0]) && taker.goal[depth].origin == Origin::User)
      return branch_from(taker.process, taker.goal[depth], guards);
  }
  return branch_from(taker.process, taker.goal.back(), {});
}

// Of two ranks in the same function, the one that is less far along made the call that the other passed over.
bool is_behind(const Route& one, const Route& other, size_t shared) {
  if (other.goal.empty() || one.goal.empty()) return other.goal.empty();
  for (size_t depth = 0; depth <= shared && depth < std::min(one.goal.size(), other.goal.size()); ++depth) {
    const ControlFlow flow(one.process.code, one.goal[depth]);
    const size_t ours = one.rounds(one.goal, depth, flow).size(), theirs = other.rounds(one.goal, depth, flow).size();
    if (ours != theirs) return ours < theirs;
    if (depth == shared) return one.goal[depth].line <= other.goal[depth].line;
  }
  return true;
}

}  // namespace

Parting find_parting(const Stretch& first, const Stretch& second) {
  const Route one(first), other(second);
  if (one.goal.empty() && other.goal.empty()) return {};
  const size_t shared = shared_depth(one, other);
  if (auto branch = extra_round(one, other, shared)) return {true, *branch};
  if (auto branch = extra_round(other, one, shared)) return {false, *branch};
  const bool first_is_taker = is_behind(one, other, shared);
  return {first_is_taker, first_is_taker ? passed_over(one, other, shared) : passed_over(other, one, shared)};
}

std::optional<Branch> find_skipped_round(const Stretch& taker_stretch, const Stretch& skipper_stretch) {
  const Route taker(taker_stretch), skipper(skipper_stretch);
  for (size_t depth = taker.goal.size(); depth-- > 0;) {
    const ControlFlow flow(taker.process.code, taker.goal[depth]);
    const Rounds ours = taker.rounds(taker.goal, depth, flow), theirs = skipper.rounds(taker.goal, depth, flow);
    if (ours.empty() || theirs.size() <= ours.size()) continue;
    const std::set<uint32_t>& skipped = theirs[theirs.size() - 2];
    if (skipped.contains(flow.statement_line(taker.goal[depth].line))) continue;
    const std::vector<Guard> guards = flow.guards(taker.goal[depth].line, skipped);
    if (!guards.empty()) return branch_from(taker.process, taker.goal[depth], guards);
  }
  return std::nullopt;
}

}  // namespace gradblame
