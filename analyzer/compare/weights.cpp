// Whether a step begins with the same weights.
#include <fmt/core.h>

#include "analyzer/compare/stages.h"

namespace gradblame::compare {
namespace {

constexpr double kWideWeights = 1e-5, kNarrowWeights = 1e-2;
constexpr double kAfterUnseenSteps = 1e-3;
// Two good checkpoints of one step are far nearer to each other than to that of the next.
constexpr double kMostShareOfUpdate = 0.5;

std::optional<ValueDifference> missing_parameters(const RoundPair& pair) {
  for (const size_t run : {1U, 0U}) {
    const std::vector<std::string> others = pair.run(1 - run).job.parameter_names();
    const std::set<std::string_view> known(others.begin(), others.end());
    ValueDifference found{Stage::Weights, DifferenceCause::Parameters};
    for (const ParameterTensor* each : pair.gradients.unpaired.at(run)) {
      if (known.contains(each->name()) || norm_of(*each) == 0) continue;
      if (found.places.empty())
        found.places = {{"Made here", each->process->site(each->process->parameters[each->id].declared_at), run == 0}};
      found.parameters.push_back(each->name());
    }
    if (found.parameters.empty()) continue;
    found.message = fmt::format("the models differ: only {} has {}", run_name(run),
                                listed(pair.run(run).job.spoken(found.parameters)));
    return found;
  }
  return std::nullopt;
}

double tolerance_at_start(const RoundPair& pair, const Gap& gap) {
  // An engine's master weights have 32 bits, but were copied from 16.
  const bool was_rounded = gap.first->sketch.is_narrow || gap.second->sketch.is_narrow ||
                           pair.first.job.processes[0]->has_engine || pair.second.job.processes[0]->has_engine;
  const double least = was_rounded && pair.is_narrow ? kNarrowWeights : kWideWeights;
  const ParameterTensor* updated = find_tensor(pair.first.updated, *gap.key);
  if (!pair.drift.starts_midway || updated == nullptr) return least;
  return least + (pair.is_narrow ? 1 : kMostShareOfUpdate) * distance_between(*gap.first, *updated) +
         (pair.is_narrow ? kNarrowWeights : 0);
}

ValueDifference describe_weights(const RoundPair& pair, const std::vector<Gap>& other, const char* what) {
  ValueDifference found{.stage = Stage::Weights, .parameters = names_of(other)};
  found.message = fmt::format("{}, in {}", what, spoken_names(pair.second.job, found.parameters));
  const Gap& first = other[0];
  if (first.first->count != first.second->count) {
    found.remarks = {fmt::format("{} has {} in the first run, and {} in the second.", first.second->name(),
                                 counted(first.first->count, "number"), first.second->count)};
  } else if (const double distance = distance_of(other); std::isfinite(distance)) {
    found.remarks = {fmt::format("They differ by {} of their length.", percent(distance))};
  }
  if (first.key->second != kAnyRank)
    found.remarks.push_back(
        fmt::format("That is on rank {}, whose weights are not those of the first rank.", first.key->second));
  return found;
}

std::optional<ValueDifference> compare_first_weights(const RoundPair& pair, const Gaps& frozen) {
  std::vector<Gap> other = pair.drift.starts_midway ? pair.weights : pair.all_weights;
  other.insert(other.end(), frozen.all.begin(), frozen.all.end());
  std::erase_if(other, [&](const Gap& each) { return each.distance <= tolerance_at_start(pair, each); });
  if (other.empty()) return std::nullopt;
  if (pair.drift.starts_midway) {
    ValueDifference found =
        describe_weights(pair, other, "the runs have other weights where both begin to be recorded");
    found.fixes = {
        "check that the checkpoint holds these, that it is loaded into them, and that it is the one of that step"};
    return found;
  }
  ValueDifference found = describe_weights(pair, other, "the runs start from other weights");
  const ParameterTensor& example = *other[0].second;
  found.places = {
      {"The first of them is made here", example.process->site(example.process->parameters[example.id].declared_at)}};
  found.fixes = {"seed both runs alike just before the model is built, or load one checkpoint into both"};
  return found;
}

}  // namespace

std::optional<ValueDifference> compare_weights(const RoundPair& pair, const Tensors& first_frozen,
                                               const Tensors& second_frozen) {
  if (std::optional<ValueDifference> missing = missing_parameters(pair)) return missing;
  const Drift& drift = pair.drift;
  if (drift.rounds == 0) return compare_first_weights(pair, Gaps(first_frozen, second_frozen));
  const bool follows_last = pair.step <= drift.last_step + 1;
  const double seen = std::max({drift.after_last_step, drift.gradients, drift.updates, drift.losses});
  const double tolerance =
      kAfterUnseenSteps + kMostGrowth * (follows_last ? std::max(drift.after_last_step, drift.weights) : seen);
  if (pair.weight_distance <= tolerance) return std::nullopt;
  std::vector<Gap> other;
  std::ranges::copy_if(pair.weights, std::back_inserter(other),
                       [&](const Gap& each) { return each.distance > tolerance; });
  ValueDifference found = describe_weights(pair, other, "the weights differ");
  found.remarks.push_back(
      follows_last
          ? "They agreed after the last update, so something else has written to them."
          : fmt::format(
                "They agreed after step {}. Of the steps since, only the loss, the norm and the rate are known.",
                drift.last_step));
  return found;
}

}  // namespace gradblame::compare
