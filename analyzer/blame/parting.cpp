#include "analyzer/blame/parting.h"

#include <algorithm>
#include <cctype>
#include <span>

#include "analyzer/wording.h"

namespace gradblame {
namespace {

size_t shared_depth(const Route& one, const Route& other) {
  const auto same_place = [&](const Call& left, const Call& right) {
    return same_function(left, right) && left.line == right.line &&
           one.process().module(left.module).path == other.process().module(right.module).path;
  };
  const Path &ours = one.goal(), &theirs = other.goal();
  return static_cast<size_t>(std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end(), same_place).first -
                             ours.begin());
}

// `local_rank != -1` asks whether the job is distributed, and is the same on every rank.
bool singles_out_ranks(const Guard& guard) {
  return depends_on_rank(guard) && !contains(guard.text, "= -1") && !contains(guard.text, ">= 0");
}

uint32_t last_statement(const ControlFlow& flow, const Guard& block) {
  uint32_t last = block.line;
  for (uint32_t line = last; flow.encloses(block, line); ++line) {
    if (!flow.statement_text(line).empty()) last = flow.statement_line(line);
  }
  return last;
}

bool leaves_loop(const ControlFlow& flow, const Guard& jump) {
  const std::string_view text = flow.statement_text(last_statement(flow, jump));
  return jump.type == Guard::Type::Jump && !flow.loops_around(jump.line).empty() &&
         (mentions(text, "break") || mentions(text, "return"));
}

// The handlers that may have swallowed an exception on the way to `target`, in one round of a loop or one call of a
// function. One that jumps is shown at its jump.
std::vector<Guard> handlers_after(const ControlFlow& flow, const Guard& round, uint32_t target) {
  const char* jump = round.type == Guard::Type::Loop ? "continue" : "return";
  std::vector<Guard> handlers;
  for (uint32_t line = round.line + 1; flow.encloses(round, line); ++line) {
    const Guard handler{Guard::Type::Jump, line, std::string(flow.statement_text(line))};
    if (flow.statement_line(line) != line) continue;
    if (contains(handler.text, "suppress(") && flow.encloses(handler, target)) handlers.push_back(handler);
    if (!handler.text.starts_with("except")) continue;
    const uint32_t last = last_statement(flow, handler);
    if (mentions(flow.statement_text(last), jump)) {
      handlers.push_back({Guard::Type::Jump, last, handler.text});
    } else if (line > target && !mentions(flow.statement_text(last), "raise")) {
      handlers.push_back(handler);
    }
  }
  return handlers;
}

// How likely a loop's own header is to give the ranks different numbers of rounds, on the scale of likelihood().
int unevenness(const Guard& loop) {
  if (loop.text.starts_with("while True") || loop.text.starts_with("while (true")) return 0;
  const size_t range = loop.text.find(" in range(");
  if (range == std::string::npos) return singles_out_ranks(loop) ? 9 : 5;
  const std::string_view bounds = std::string_view(loop.text).substr(range + 10);
  if (contains(bounds, "len(") || (singles_out_ranks(loop) && !bounds.starts_with("rank,"))) return 7;
  const bool is_named =
      std::any_of(bounds.begin(), bounds.end(), [](unsigned char each) { return std::islower(each); });
  return !is_named ? 0 : contains(bounds, "epoch") ? 1 : 3;
}

// A limit on a counter is the same on every rank, and a jump that follows ops would have shown as an extra round.
int likelihood(const Guard& guard, bool leaves, bool follows_ops) {
  if (singles_out_ranks(guard)) return 8;
  if (!leaves) return follows_ops || guard.type != Guard::Type::Jump ? 2 : 6;
  for (const char* counter : {"step", "iter", "idx", "index", "max_", "limit", "dry_run", "debug"}) {
    if (contains(guard.text, counter)) return 2;
  }
  return 6;
}

struct Suspect {
  int likelihood;
  size_t depth;
  Guard guard;
  Parting::Type type;
};

void add_suspects(const Route& taker, size_t depth, const Guard& loop, std::vector<Suspect>& suspects) {
  const Call& call = taker.goal()[depth];
  const ControlFlow& flow = taker.flow(call);
  const auto work = taker.work(taker.goal(), depth);
  const auto first_op = work.lower_bound(loop.line);
  const int discount = call.origin == Origin::User ? 0 : 2;
  suspects.push_back({unevenness(loop) - discount, depth, loop, Parting::Type::LeftLoop});
  std::vector<Guard> guards = flow.jumps_in(loop);
  std::erase_if(guards, [&](const Guard& jump) {
    return jump.text.starts_with("except") || (jump.line > call.line && !leaves_loop(flow, jump));
  });
  for (const auto& more : {flow.guards(call.line, {}), handlers_after(flow, loop, call.line)}) {
    std::copy_if(more.begin(), more.end(), std::back_inserter(guards),
                 [&](const Guard& guard) { return flow.encloses(loop, guard.line); });
  }
  for (const Guard& guard : guards) {
    const auto is_known = [&](const Suspect& known) { return known.depth == depth && known.guard.line == guard.line; };
    if (std::any_of(suspects.begin(), suspects.end(), is_known)) continue;
    const bool follows_ops = first_op != work.end() && first_op->first <= guard.line;
    const bool leaves = leaves_loop(flow, guard);
    suspects.push_back({likelihood(guard, leaves, follows_ops) - 2 * discount, depth, guard,
                        leaves ? Parting::Type::LeftLoop : Parting::Type::DroppedRound});
  }
}

// The conditions at which a rank that made no further call may have ended its program: those that follow the last
// line it ran with no op in between.
std::vector<Guard> exits_taken(const Route& taker, const Route& skipper, size_t depth) {
  const Call& call = taker.goal()[depth];
  const ControlFlow& flow = taker.flow(call);
  const std::vector<Guard> loops = flow.loops_around(call.line);
  const Route::Rounds rounds = skipper.rounds(taker.goal(), depth);
  if (!skipper.goal().empty() || call.origin != Origin::User || loops.empty() || rounds.empty() ||
      rounds.back().empty())
    return {};
  const uint32_t last = *rounds.back().rbegin();
  const auto work = taker.work(taker.goal(), depth);
  const auto next_op = work.upper_bound(last);
  std::vector<Guard> exits = flow.exits_in(loops[0]);
  std::erase_if(exits, [&](const Guard& exit) {
    return !flow.encloses(exit, last) && (exit.line < last || (next_op != work.end() && next_op->first <= exit.line));
  });
  return exits;
}

// The trace cannot tell these apart, so the likeliest is blamed and its close rivals are shown with it.
Parting likeliest(const Route& taker, std::vector<Suspect> suspects) {
  constexpr size_t kMostShown = 3;
  std::stable_sort(suspects.begin(), suspects.end(),
                   [](const Suspect& left, const Suspect& right) { return left.likelihood > right.likelihood; });
  Parting parting{.branch = branch_from(taker.process(), taker.goal()[suspects[0].depth], {suspects[0].guard}),
                  .type = suspects[0].type};
  for (size_t index = 1; index < std::min(suspects.size(), kMostShown) && suspects[index].likelihood > 1; ++index) {
    parting.branch.other_guards.push_back(
        taker.process().site_at_line(taker.goal()[suspects[index].depth].stack, suspects[index].guard.line));
  }
  return parting;
}

// A decorator such as @rank_zero_only guards the whole function.
std::vector<Guard> guards_of_callee(const ControlFlow& flow, uint32_t line) {
  std::vector<Guard> decorators = flow.decorators_of(line);
  std::erase_if(decorators, [](const Guard& decorator) { return !singles_out_ranks(decorator); });
  return decorators.empty() ? flow.guards(line, {}) : decorators;
}

// The guard, in the deepest function that both were in, of the call that the skipper passed over.
Parting passed_over(const Route& taker, const Route& skipper, size_t shared) {
  const Path& goal = taker.goal();
  if (goal.empty()) return {};
  const auto at = [&](size_t depth, const std::vector<Guard>& guards) {
    const bool left = !guards.empty() && leaves_loop(taker.flow(goal[depth]), guards[0]);
    return Parting{.branch = branch_from(taker.process(), goal[depth], guards),
                   .type = left ? Parting::Type::LeftLoop : Parting::Type::Branch};
  };
  for (size_t depth = goal.size(); depth-- > std::min(shared, goal.size() - 1);) {
    const Route::Rounds ours = taker.rounds(goal, depth), theirs = skipper.rounds(goal, depth);
    if (theirs.empty() && depth > shared) continue;
    const std::set<uint32_t> ran =
        theirs.empty() ? std::set<uint32_t>() : theirs[std::min(std::max<size_t>(ours.size(), 1), theirs.size()) - 1];
    const std::vector<Guard> guards = taker.flow(goal[depth]).guards(goal[depth].line, ran);
    // A condition that singles out ranks further in says more than one here that both may have met.
    const bool is_weak = !guards.empty() && !singles_out_ranks(guards[0]);
    for (size_t inner = depth + 1; (guards.empty() || is_weak) && inner < goal.size(); ++inner) {
      if (!skipper.rounds(goal, inner).empty()) continue;
      const std::vector<Guard> within = guards_of_callee(taker.flow(goal[inner]), goal[inner].line);
      if (!within.empty() && singles_out_ranks(within[0]) && goal[inner].origin == Origin::User)
        return at(inner, within);
    }
    if (!guards.empty()) return at(depth, guards);
    if (const auto exits = exits_taken(taker, skipper, depth); !exits.empty() && exits[0].line < goal[depth].line)
      return {.branch = branch_from(taker.process(), goal[depth], exits), .type = Parting::Type::LeftLoop};
  }
  return at(goal.size() - 1, {});
}

// The taker has been inside some loops all along, and the skipper has left them.
std::optional<Parting> left_loop(const Route& taker, const Route& skipper, const Parting& guarded) {
  std::vector<Suspect> suspects;
  bool went_round = false, skipper_is_inside = false;
  for (size_t depth = taker.goal().size(); depth-- > 0 && !skipper_is_inside;) {
    const Call& call = taker.goal()[depth];
    for (const Guard& loop : taker.flow(call).loops_around(call.line)) {
      skipper_is_inside = skipper.ends_in(taker.goal(), depth, loop);
      if (skipper_is_inside) break;
      if (!taker.stayed_in(taker.goal(), depth, loop)) continue;
      const size_t theirs = skipper.rounds(taker.goal(), depth).size();
      went_round = went_round || (theirs > 0 && taker.rounds(taker.goal(), depth).size() > theirs);
      add_suspects(taker, depth, loop, suspects);
      for (const Guard& exit : exits_taken(taker, skipper, depth))
        suspects.push_back({likelihood(exit, true, true), depth, exit, Parting::Type::LeftLoop});
    }
  }
  if (suspects.empty() || (!went_round && guarded.branch.guard)) return std::nullopt;
  return likeliest(taker, std::move(suspects));
}

// The skipper's loop had no round at all, as over an empty loader.
std::optional<Parting> empty_loop(const Route& taker, const Route& skipper, size_t shared) {
  for (size_t depth = shared; depth < taker.goal().size(); ++depth) {
    const Call& call = taker.goal()[depth];
    for (const Guard& loop : taker.flow(call).loops_around(call.line)) {
      if (call.origin == Origin::User && unevenness(loop) > 1 && !skipper.ends_in(taker.goal(), depth, loop))
        return Parting{.branch = branch_from(taker.process(), call, {loop}), .type = Parting::Type::LeftLoop};
    }
  }
  return std::nullopt;
}

// Of two ranks in the same function, the one that is less far along made the call that the other passed over.
bool is_behind(const Route& one, const Route& other, size_t shared) {
  if (other.goal().empty() || one.goal().empty()) return other.goal().empty();
  for (size_t depth = 0; depth <= shared && depth < std::min(one.goal().size(), other.goal().size()); ++depth) {
    const size_t ours = one.rounds(one.goal(), depth).size(), theirs = other.rounds(one.goal(), depth).size();
    if (ours != theirs) return ours < theirs;
    if (depth == shared) return one.goal()[depth].line <= other.goal()[depth].line;
  }
  return true;
}

bool is_plainly_extra(const Side& side, const Parting& guarded) {
  return !side.call_paired_before && guarded.branch.guard && singles_out_ranks(*guarded.branch.guard);
}

// A condition on a rank's own results or surroundings, as against one on settings or counters.
bool may_differ_by_rank(const Guard& guard) {
  for (const char* word :
       {"loss", "score", "best", "acc", "metric", "improve", "nan", "finite", "random", "time", "exists"}) {
    if (contains(guard.text, word) && !contains(guard.text, "accum")) return true;
  }
  return false;
}

// One rank seems to be still in a loop that the other has left for a guarded call. It may as well have left the loop
// too, passed that call by and come round again. That is likelier if the loop's length has been seen to agree.
bool passed_by(const Parting& left, const Side& other, const Parting& guarded) {
  return left.branch.guard->type == Guard::Type::Loop && guarded.type == Parting::Type::Branch &&
         guarded.branch.guard && may_differ_by_rank(*guarded.branch.guard) &&
         (other.call_paired_before || unevenness(*left.branch.guard) <= 3);
}

Parting taken_by(bool first, Parting parting) {
  parting.first_is_taker = first;
  return parting;
}

// The statements of a round that `skipper` ran beyond the taker's, where no line runs backwards to show it.
std::set<uint32_t> doubled_statements(const Route& taker, const Route& skipper, size_t depth, const Guard& loop) {
  const auto ours = taker.work(taker.goal(), depth), theirs = skipper.work(taker.goal(), depth);
  const auto opening = ours.lower_bound(loop.line);
  std::set<uint32_t> doubled;
  for (const auto& [line, ops] : theirs) {
    if (!ours.contains(line) || ops > ours.at(line)) doubled.insert(line);
  }
  return opening != ours.end() && doubled.contains(opening->first) ? doubled : std::set<uint32_t>();
}

}  // namespace

Parting find_parting(const Side& first, const Side& second) {
  const Route one(first.stretch), other(second.stretch);
  const size_t shared = shared_depth(one, other);
  const Parting ours = passed_over(one, other, shared), theirs = passed_over(other, one, shared);
  if (const bool extra = is_plainly_extra(first, ours); extra != is_plainly_extra(second, theirs))
    return taken_by(extra, extra ? ours : theirs);
  for (const bool first_stays : {true, false}) {
    const auto left = first_stays ? left_loop(one, other, ours) : left_loop(other, one, theirs);
    if (!left) continue;
    Parting guarded = first_stays ? theirs : ours;
    if (!passed_by(*left, first_stays ? second : first, guarded)) return taken_by(first_stays, *left);
    guarded.branch.other_guards.push_back(left->branch.site);
    return taken_by(!first_stays, guarded);
  }
  const bool behind = is_behind(one, other, shared);
  if ((behind ? ours : theirs).branch.guard) return taken_by(behind, behind ? ours : theirs);
  if (auto parting = behind ? empty_loop(one, other, shared) : empty_loop(other, one, shared))
    return taken_by(behind, *parting);
  const bool first_is_taker = (behind ? theirs : ours).branch.guard ? !behind : behind;
  return taken_by(first_is_taker, first_is_taker ? ours : theirs);
}

std::optional<Branch> find_skipped_round(const Stretch& taker_stretch, const Stretch& skipper_stretch) {
  const Route taker(taker_stretch), skipper(skipper_stretch);
  for (size_t depth = taker.goal().size(); depth-- > 0;) {
    const Call& call = taker.goal()[depth];
    const ControlFlow& flow = taker.flow(call);
    const std::vector<Guard> loops = flow.loops_around(call.line);
    const Route::Rounds ours = taker.rounds(taker.goal(), depth), theirs = skipper.rounds(taker.goal(), depth);
    const std::optional<Guard> round = loops.empty() ? flow.function_around(call.line) : loops[0];
    if (ours.empty() || (theirs.size() <= ours.size() && !round)) continue;
    const std::set<uint32_t> skipped = theirs.size() > ours.size()
                                           ? theirs[theirs.size() - 2]
                                           : doubled_statements(taker, skipper, depth, round.value_or(Guard{}));
    if (skipped.empty()) continue;
    std::vector<Guard> guards;
    if (!skipped.contains(flow.statement_line(call.line))) guards = flow.guards(call.line, skipped);
    std::erase_if(guards, [&](const Guard& guard) { return leaves_loop(flow, guard); });
    if (round) {
      const std::vector<Guard> handlers = handlers_after(flow, *round, call.line);
      if (guards.empty() || guards[0].text.starts_with("except")) guards = handlers;
    }
    if (!guards.empty()) return branch_from(taker.process(), call, guards);
    // The round was left out further in, where a condition that runs no op leaves no sign.
    for (const Call& inner : std::span(taker.goal()).subspan(depth + 1)) {
      guards = inner.origin == Origin::User ? taker.flow(inner).guards(inner.line, {}) : std::vector<Guard>();
      if (!guards.empty()) return branch_from(taker.process(), inner, guards);
    }
  }
  return std::nullopt;
}

}  // namespace gradblame
