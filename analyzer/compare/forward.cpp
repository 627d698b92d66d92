// Names the op whose result is the first to differ.
#include <fmt/core.h>

#include "analyzer/compare/rank_pair.h"

namespace gradblame::compare {
namespace {

constexpr Ordinal kFurthestMaker = 100'000;
constexpr const char* kUnmatchedResult = "This gives a result that the other run does not have";

// The op at which the other run parts is merely the one that follows this run's.
bool has_extra_op(const RankPair& both, size_t run) {
  const std::vector<SnapshotEntry>& entries = both.ranks.at(run)->entries;
  const auto index = static_cast<uint32_t>(both.partings.at(run).entry - entries.data());
  const Ordinal others = both.partings.at(1 - run).entry->op;
  const Site place = both.ranks.at(1 - run)->process->site_of(others);
  const auto likeness = [&](Ordinal op) {
    if (both.name_of_op(run, op) != both.name_of_op(1 - run, others)) return 0;
    return both.ranks.at(run)->process->site_of(op).is_on_line_of(place) ? 2 : 1;
  };
  const int own = likeness(entries[index].op);
  return std::ranges::any_of(entries, [&](const SnapshotEntry& each) {
    return std::ranges::count(each.sources, index) > 0 && likeness(each.op) > own;
  });
}

bool draws_at_parting(const RankPair& both, size_t run) {
  return std::ranges::any_of(both.ranks.at(run)->entries, [&](const SnapshotEntry& each) {
    return each.role == SnapshotRole::Draw && each.op == both.partings.at(run).entry->op;
  });
}

// An operand of the op that is made of no weight, as a mask is, and that the other run does not have.
const SnapshotEntry* other_operand(const RankPair& both, size_t run) {
  const std::vector<SnapshotEntry>& others = both.ranks.at(1 - run)->entries;
  for (const SnapshotEntry& entry : both.ranks.at(run)->entries) {
    if (entry.role == SnapshotRole::Data && entry.op == both.partings.at(run).entry->op && !entry.numbers.empty() &&
        std::ranges::none_of(others, [&](const SnapshotEntry& each) { return is_same_digest(entry, each); }))
      return &entry;
  }
  return nullptr;
}

StackId maker_of_operand(const Process& process, const SnapshotEntry& operand) {
  const Event reader = process.event_at(operand.op);
  if (operand.part >= reader.inputs.size()) return 0;
  StackId maker = 0;
  process.trace.visit(operand.op - std::min(operand.op - 1, kFurthestMaker), operand.op - 1,
                      [&](Ordinal, const Event& event) {
                        if (event.kind == Kind::Op &&
                            std::ranges::count(event.outputs, reader.inputs[operand.part].id, &Operand::id) > 0)
                          maker = event.stack;
                      });
  return maker;
}

// L-BFGS and sharpness-aware steps move the weights between their backwards, which are sketched only before those.
// The stack is 0 for a write by the optimizer itself.
std::optional<StackId> earlier_write_to_weight(const Round& round, const Process& process, Ordinal op) {
  const auto first = std::ranges::lower_bound(process.backwards, round.recorded_step, {}, &Backward::step);
  if (first == process.backwards.end() || first->end == 0 || first->end >= op) return std::nullopt;
  const std::vector<Operand> read = process.event_at(op).inputs;
  std::optional<StackId> writer;
  process.trace.visit(first->end, op - 1, [&](Ordinal, const Event& event) {
    const auto is_written_weight = [&](const Operand& each) {
      const Meaning* meaning = process.meaning(each.id);
      return (event.kind == Kind::Updated || each.has(Operand::kWritten)) && !each.has(Operand::kGradient) &&
             meaning != nullptr && meaning->role == Meaning::Role::Itself &&
             std::ranges::count(read, each.id, &Operand::id) > 0;
    };
    if (std::ranges::any_of(event.inputs, is_written_weight))
      writer = event.stack != 0 ? event.stack : writer.value_or(0);
    if (event.kind == Kind::Step) writer.reset();  // What it left was sketched.
  });
  return writer;
}

ValueDifference describe_forward(const RoundPair& pair, const RankPair& both) {
  const size_t run = has_extra_op(both, 0) ? 0 : 1;
  const Process& process = *both.ranks.at(run)->process;
  if (const std::optional<StackId> writer =
          earlier_write_to_weight(pair.run(run), process, both.partings.at(run).entry->op)) {
    return {.stage = Stage::Update,
            .message = "the weights are moved between the step's backward passes, and the forward after that differs",
            .places = {{"They are moved here", process.site(*writer), run == 0},
                       both.place(run, "The first result that differs")}};
  }
  const SnapshotEntry* operand = other_operand(both, run);
  const bool is_of_drawn_data = operand != nullptr && operand->has(snapshot_flag::kDrawn);
  std::vector<ValueDifference::Place> draws;
  for (const size_t each : {1U, 0U}) {
    const std::optional<ValueDifference::Place> drawn =
        is_of_drawn_data ? first_draw(pair.run(each), each, true) : std::nullopt;
    if (draws_at_parting(both, each))
      draws.push_back(both.place(each, "Random numbers are drawn here"));
    else if (drawn)
      draws.push_back(*drawn);
  }
  if (!draws.empty()) return describe_draws(pair, std::move(draws), true);
  ValueDifference found{Stage::Forward, DifferenceCause::Op};
  found.places = {both.place(run, kUnmatchedResult)};
  found.message = fmt::format("the forward first differs at {}, in `{}`", line_of(found.places[0].site),
                              short_op_name(both.name_of_op(run, both.partings.at(run).entry->op)));
  if (operand != nullptr) {
    found.places.push_back({"It reads a tensor that is made of no weight, as a mask is, and that differs",
                            process.site(maker_of_operand(process, *operand)), run == 0});
  }
  const ValueDifference::Place other = both.place(1 - run, "The first result that differs there");
  if (!has_extra_op(both, run) && !other.site.is_on_line_of(found.places[0].site)) found.places.push_back(other);
  return found;
}

}  // namespace

OpSearch compare_forwards(const RoundPair& pair) {
  const auto [agreement, both] =
      search_ranks(pair, SnapshotRole::Result, [](size_t, const Process&, const SnapshotEntry&) { return true; });
  if (!both) return {agreement};
  // One run only goes on from the other's loss, as by a factor.
  for (const size_t run : {0U, 1U}) {
    if (both->partings.at(run).differs || both->partings.at(1 - run).entry == nullptr) continue;
    const ValueDifference::Place place = both->place(1 - run, kUnmatchedResult);
    return {agreement, ValueDifference{.stage = Stage::Forward,
                                       .cause = DifferenceCause::Op,
                                       .message = "the forward first differs at " + line_of(place.site),
                                       .places = {place}}};
  }
  if (both->partings[0].entry == nullptr || both->partings[1].entry == nullptr) return {agreement};
  return {agreement, describe_forward(pair, *both)};
}

}  // namespace gradblame::compare
