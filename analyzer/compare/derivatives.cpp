// Where the forwards agree, names the op whose derivative is the first to differ.
#include <fmt/core.h>

#include "analyzer/compare/rank_pair.h"

namespace gradblame::compare {
namespace {

std::optional<Measured> gradient_into(const RankValues& rank, const SnapshotEntry& derivative) {
  std::optional<Measured> sum;
  for (const uint32_t source : derivative.sources) {
    const Measured part = Measured::of(rank.entries[source]);
    if (sum && sum->count != part.count) return std::nullopt;  // They are for several results.
    sum = sum ? Measured{sum->sketch += part.sketch, NAN, part.count} : part;
  }
  return sum;
}

// The other run's ops that gave what this one gave in forward. Nothing if that is not known, as of a Function.
std::optional<std::set<Ordinal>> twins_of(const RankValues& own, Ordinal op, const RankValues& other,
                                          double tolerance) {
  const auto is_result = [](const SnapshotEntry& each) {
    return each.role == SnapshotRole::Result && !each.numbers.empty();
  };
  const auto result =
      std::ranges::find_if(own.entries, [&](const SnapshotEntry& each) { return is_result(each) && each.op == op; });
  if (result == own.entries.end()) return std::nullopt;
  std::set<Ordinal> twins;
  for (const SnapshotEntry& each : other.entries) {
    if (is_result(each) && distance_between(Measured::of(each), Measured::of(*result)) <= tolerance)
      twins.insert(each.op);
  }
  return twins;
}

enum class Twin : uint8_t {
  GotOther,  // A part of the gradient is missing or extra, so the fault lies on that branch.
  GotSame,
  GotNone
};

// What the same op got in the other run's backward.
Twin twin_of(const RoundPair& pair, const RankPair& both, size_t run) {
  const RankValues &own = *both.ranks.at(run), &other = *both.ranks.at(1 - run);
  const SnapshotEntry& derivative = *both.partings.at(run).entry;
  const std::optional<Measured> got = gradient_into(own, derivative);
  const std::optional<std::set<Ordinal>> twins = twins_of(own, derivative.op, other, op_tolerance(pair));
  bool has_derivative = false;
  for (const SnapshotEntry& each : other.entries) {
    if (each.role != SnapshotRole::Derivative) continue;
    const bool is_twin = twins && twins->contains(each.op);
    has_derivative = has_derivative || is_twin;
    const std::optional<Measured> others = gradient_into(other, each);
    if (got && (!others || !others->was_read() || distance_between(*got, *others) > op_tolerance(pair))) continue;
    if (!twins || is_twin || other.process->event_at(each.op).kind == Kind::Function) return Twin::GotSame;
  }
  return twins && !twins->empty() && !has_derivative ? Twin::GotNone : Twin::GotOther;
}

ValueDifference describe_derivative(const RankPair& both, size_t run, Twin twin) {
  ValueDifference found{Stage::Gradients, DifferenceCause::Derivative};
  const bool is_cut = twin == Twin::GotNone;
  found.places = {both.place(run, is_cut ? "In the other run, no gradient passes back through this"
                                         : "Its backward gives a gradient that the other run does not have")};
  const std::string op = fmt::format("`{}` at {}", short_op_name(both.name_of_op(run, both.partings.at(run).entry->op)),
                                     line_of(found.places[0].site));
  found.message = is_cut ? fmt::format("the forward agrees, and only {} takes the derivative of {}", run_name(run), op)
                         : fmt::format("the forward agrees, and the derivative of {} does not", op);
  if (is_cut) found.fixes = {"look for a detach or a no_grad there in the other run"};
  if (!is_cut && both.op(run).kind == Kind::Function)
    found.fixes = {"check that Function's backward with torch.autograd.gradcheck"};
  return found;
}

}  // namespace

OpSearch compare_derivatives(const RoundPair& pair) {
  std::array<std::set<std::string_view>, 2> wanted;
  for (const Gap& each : pair.differing) {
    wanted[0].insert(each.first->name());
    wanted[1].insert(each.second->name());
  }
  const auto [agreement, both] =
      search_ranks(pair, SnapshotRole::Derivative, [&](size_t run, const Process& process, const SnapshotEntry& entry) {
        const Meaning* meaning = process.meaning(entry.parameter);
        return meaning != nullptr && std::ranges::any_of(meaning->parameters, [&](ParameterId id) {
                 return wanted.at(run).contains(process.parameters[id].name);
               });
      });
  if (!both) return {agreement};
  std::array twins = {Twin::GotOther, Twin::GotOther};
  for (const size_t run : {0U, 1U}) {
    if (both->partings.at(run).entry != nullptr && both->op(run).stack != 0) twins.at(run) = twin_of(pair, *both, run);
  }
  // Of two that got the same, a Function is likelier to be wrong than one of torch's own ops.
  const bool prefers_first =
      twins[0] != Twin::GotOther &&
      (twins[1] == Twin::GotOther || (both->op(0).kind == Kind::Function && both->op(1).kind != Kind::Function));
  const size_t run = prefers_first ? 0 : 1;
  if (twins.at(run) == Twin::GotOther) return {agreement};
  ValueDifference found = describe_derivative(*both, run, twins.at(run));
  if (twins.at(1 - run) == Twin::GotSame) {
    ValueDifference::Place other = both->place(1 - run, "The first derivative that differs there");
    if (!other.site.is_on_line_of(found.places[0].site)) found.places.push_back(std::move(other));
  }
  return {agreement, found};
}

}  // namespace gradblame::compare
