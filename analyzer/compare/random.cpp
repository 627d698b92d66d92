// Tells of dropout and its like, whose numbers depend on the seed, the device and the split of a batch.
#include <fmt/core.h>

#include "analyzer/compare/stages.h"
#include "analyzer/model/terms.h"

namespace gradblame::compare {

std::optional<ValueDifference::Place> first_draw(const Round& round, size_t run, bool of_data) {
  for (const RankValues& rank : round.ranks) {
    for (const SnapshotEntry& entry : rank.entries) {
      if (entry.role == SnapshotRole::Draw && entry.has(snapshot_flag::kDrawn) == of_data)
        return ValueDifference::Place{"Random numbers are drawn here", rank.process->site_of(entry.op), run == 0};
    }
  }
  return std::nullopt;
}

ValueDifference describe_draws(const RoundPair& pair, std::vector<ValueDifference::Place> draws, bool is_certain) {
  ValueDifference found{.stage = Stage::Forward, .cause = DifferenceCause::Random};
  const Process& process = *pair.second.job.processes[0];
  const std::string without =
      python_or_cpp(process, "set every dropout's `p` to 0 in both", "set every dropout's probability to 0 in both");
  if (draws.size() == 1) {
    found.message =
        fmt::format("only {} draws random numbers in forward, as dropout does", run_name(draws[0].is_in_first ? 0 : 1));
    found.fixes = {"check that both models are in training mode, and have the same dropout"};
  } else {
    found.message =
        is_certain ? "dropout, or another random op, draws other numbers in the two runs"
                   : "the forward differs, and has dropout or another random op, which seems to draw other numbers";
    found.remarks = {"That is no fault by itself, but it hides any other difference."};
    found.fixes = {"to compare the runs, " + without};
    draws.pop_back();
    if (!split_alike(pair.first, pair.second)) {
      found.remarks.emplace_back(
          "The runs split the batch in different ways, so that no seed would give them the same numbers.");
    } else {
      found.fixes.emplace_back(pair.drift.starts_midway
                                   ? "or save the generator's state with the checkpoint, and restore it"
                                   : "or seed both alike just before the loop, if they have the same probabilities");
    }
  }
  found.places = std::move(draws);
  return found;
}

std::optional<ValueDifference> by_random_numbers(const RoundPair& pair) {
  if (pair.first.ranks.empty() || pair.second.ranks.empty()) return std::nullopt;
  std::vector<ValueDifference::Place> draws;
  for (const size_t run : {1U, 0U}) {
    if (const auto draw = first_draw(pair.run(run), run, false)) draws.push_back(*draw);
  }
  const bool are_both_seen = !pair.first.is_compiled && !pair.second.is_compiled;
  // Had both drawn other numbers all along, the steps before would not have agreed.
  if (draws.empty() || (draws.size() == 2 && pair.drift.rounds > 0)) return std::nullopt;
  if (draws.size() == 1 && !are_both_seen) draws.push_back(draws[0]);
  return describe_draws(pair, std::move(draws), false);
}

}  // namespace gradblame::compare
