// Whether the optimizers read the same gradients. Other data or another forward count only as the reason why not.
#include <fmt/core.h>

#include "analyzer/compare/stages.h"

namespace gradblame::compare {
namespace {

constexpr double kWideLosses = 1e-4, kNarrowLosses = 1e-2;
constexpr double kLeastOfOtherData = 0.3;  // Between the gradients of two batches.
constexpr double kLeastScale = 2e-3;       // That is told from none, if the directions agree closely.
constexpr size_t kMostLayers = 48;

// Clipping hides a factor from the optimizer, as long as both norms are above its limit.
std::optional<double> ratio_before_clipping(const RoundPair& pair) {
  const CurvePoint *first = pair.first.point(), *second = pair.second.point();
  if (first == nullptr || second == nullptr || !first->is_from_clip || !second->is_from_clip ||
      pair.first.settings.size() != pair.second.settings.size())
    return std::nullopt;
  const double ratio = second->norm.value_or(NAN) / first->norm.value_or(NAN);
  return std::isfinite(ratio) && ratio > 0 ? std::optional(ratio) : std::nullopt;
}

// Empty unless the gradients have the same direction and another length.
std::string describe_scale(const RoundPair& pair) {
  const std::vector<Gap>& gaps = pair.gradients_above_noise;
  const double ratio = ratio_of(gaps), rest = std::isnormal(ratio) ? distance_of(gaps, ratio) : INFINITY;
  if (rest > std::min(pair.gradient_tolerance, kLargestTolerance)) return "";
  const auto is_other = [&](double factor) {
    return distance_between(factor, 1) >
           (pair.is_narrow ? kNarrowLosses : kLeastScale) + kGradientGrowth * (rest + pair.drift.gradients);
  };
  const std::optional<double> unclipped = ratio_before_clipping(pair);
  const auto sentence = [](double factor, const char* when) {
    return fmt::format("every gradient is {} times as long in the second run{}", figure(factor), when);
  };
  if (unclipped && is_other(*unclipped))
    return sentence(*unclipped, is_other(ratio / *unclipped) ? ", before clipping" : "");
  const bool is_clipped = unclipped || (pair.first.point() != nullptr && pair.first.point()->clipped_norm) ||
                          (pair.second.point() != nullptr && pair.second.point()->clipped_norm);
  return is_other(ratio) ? sentence(ratio, is_clipped ? ", after clipping" : "") : "";
}

std::string ratio_and_angle(const RoundPair& pair) {
  const double ratio = ratio_of(pair.differing), degrees = degrees_of(pair.differing);
  const std::string names = spoken_names(pair.second.job, names_of(pair.differing));
  if (!std::isfinite(distance_of(pair.differing)))
    return fmt::format("The gradients of {} are NaN or Inf in one run only.", names);
  if (!std::isnormal(ratio))
    return fmt::format("The gradients of {} are zero in {} only.", names, run_name(ratio == 0 ? 1 : 0));
  const std::optional<double> unclipped = ratio_before_clipping(pair);
  const bool is_hidden = unclipped && distance_between(*unclipped, ratio_of(pair.gradients.all)) > kNarrowLosses;
  return fmt::format(
      "In the second run the gradients of {} are {} times as long{}{}.", names, figure(ratio),
      std::isnan(degrees) ? "" : fmt::format(", at an angle of {:.{}f}°", degrees, degrees < 10 ? 1 : 0),
      is_hidden ? fmt::format(". Before clipping, the norm is {} times as large", figure(*unclipped)) : "");
}

// Empty unless they differ.
std::string describe_losses(const RoundPair& pair) {
  const CurvePoint *first = pair.first.point(), *second = pair.second.point();
  if (first == nullptr || second == nullptr || !first->loss || !second->loss) return "";
  const double tolerance =
      (pair.is_narrow ? kNarrowLosses : kWideLosses) + kMostGrowth * pair.drift.losses + pair.weight_distance;
  if (distance_between(*first->loss, *second->loss) <= tolerance) return "";
  return fmt::format("the loss is {:.5g} in the first run, and {:.5g} in the second", *first->loss, *second->loss);
}

bool is_split_otherwise(const RoundPair& pair) {
  return !pair.first.ranks.empty() && !pair.second.ranks.empty() && !split_alike(pair.first, pair.second);
}

std::string why_no_line(const RoundPair& pair) {
  if (pair.first.is_compiled || pair.second.is_compiled)
    return "for the line, record both with `gradblame run --eager`";
  if (is_split_otherwise(pair)) return "for the line, record both with the same ranks and micro-batches";
  const auto has_ops = [](const Round& round) {
    return !round.ranks.empty() &&
           std::ranges::count(round.ranks[0].entries, SnapshotRole::Result, &SnapshotEntry::role) > 0;
  };
  return has_ops(pair.first) && has_ops(pair.second)
             ? ""
             : "for the line, save a checkpoint just before this step in both: the ops are compared in the first two "
               "steps, and after a checkpoint";
}

std::optional<ValueDifference> one_sided_gradients(const RoundPair& pair) {
  for (const size_t run : {0U, 1U}) {
    ValueDifference found{Stage::Gradients, DifferenceCause::Parameters};
    for (const ParameterTensor* each : pair.gradients.unpaired.at(run)) {
      if (norm_of(*each) > 0) found.parameters.push_back(each->name());
    }
    if (found.parameters.empty()) continue;
    found.message = fmt::format("only in {} does an optimizer get a gradient for {}", run_name(run),
                                listed(pair.run(run).job.spoken(found.parameters)));
    found.fixes = {
        "`gradblame diff` without --values names the line that freezes them, cuts them off or leaves them out"};
    return found;
  }
  return std::nullopt;
}

// From the same weights and in 32 bits, an op whose result jumps is no rounding, though the gradients barely show it.
std::optional<ValueDifference> by_slight_forward(const RoundPair& pair) {
  constexpr double kLeastSlight = 2e-5;
  const double distance = distance_of(pair.gradients.all);
  if (pair.drift.rounds > 0 || pair.is_narrow || distance < kLeastSlight || pair.weight_distance > 0)
    return std::nullopt;
  std::optional<ValueDifference> found = compare_forwards(pair).difference;
  if (found) found->remarks.push_back(fmt::format("The gradients differ by only {}.", percent(distance)));
  return found;
}

ValueDifference by_backward(const RoundPair& pair, const std::string& scale, bool forward_agrees) {
  const OpSearch derivatives = forward_agrees ? compare_derivatives(pair) : OpSearch{};
  if (derivatives.difference) return *derivatives.difference;
  ValueDifference found{.stage = Stage::Gradients, .cause = DifferenceCause::Scale, .message = scale};
  if (derivatives.agreement == Agreement::Same) {
    found.cause = DifferenceCause::AfterBackward;
    if (scale.empty()) found.message = "backward gives the same gradients, and the optimizers read other ones";
    found.fixes = {
        "compare what lies between backward and the step: hooks, averaging, clipping, scaling and clearing. "
        "`gradblame why` shows each run's lines"};
  } else if (!scale.empty()) {
    found.fixes = {
        "compare what the loss is divided by: micro-batches, ranks or tokens. `gradblame why` shows each run's factors "
        "and their lines"};
  } else {
    found.cause = DifferenceCause::Unknown;
    found.message = fmt::format("{} the gradients of {} differ",
                                forward_agrees ? "the forward agrees, and" : "the loss does not show it, but",
                                spoken_names(pair.second.job, names_of(pair.differing)));
  }
  return found;
}

ValueDifference by_forward_or_backward(const RoundPair& pair, const std::string& scale) {
  const OpSearch forward = compare_forwards(pair);
  if (forward.difference) return *forward.difference;
  const std::string losses = describe_losses(pair);
  const bool forward_may_differ = scale.empty() && forward.agreement != Agreement::Same;
  const std::optional<ValueDifference> random = forward_may_differ ? by_random_numbers(pair) : std::nullopt;
  if (random) return *random;
  ValueDifference found =
      forward_may_differ && (!losses.empty() || forward.agreement == Agreement::Other)
          ? ValueDifference{.stage = Stage::Forward,
                            .message = "the forward differs" + (losses.empty() ? "" : ": " + losses)}
          : by_backward(pair, scale, forward.agreement == Agreement::Same);
  if (const std::string advice = why_no_line(pair); !advice.empty() && found.cause == DifferenceCause::Unknown)
    found.fixes.push_back(advice);
  if (found.stage == Stage::Forward && is_split_otherwise(pair))
    found.remarks.emplace_back(
        "The runs split the batch in different ways. That alone changes a batch norm, a loss that compares samples, "
        "and a mean over micro-batches of unequal length.");
  return found;
}

}  // namespace

std::optional<ValueDifference> compare_gradients(const RoundPair& pair) {
  const std::string scale = describe_scale(pair);
  const bool may_be_data = pair.drift.data == Agreement::Same && distance_of(pair.gradients.all) > kLeastOfOtherData;
  if ((pair.gradients_differ() || may_be_data) && scale.empty() &&
      data_agreement(pair.first, pair.second) == Agreement::Other)
    return describe_data(pair);
  std::optional<ValueDifference> one_sided = one_sided_gradients(pair);
  if (!pair.gradients_differ() && scale.empty()) return one_sided ? one_sided : by_slight_forward(pair);
  ValueDifference found = by_forward_or_backward(pair, scale);
  // Clipping makes all others differ too.
  if (one_sided && found.stage == Stage::Gradients) return one_sided;
  found.parameters = names_of(scale.empty() ? pair.differing : pair.gradients.all);
  if (scale.empty()) found.remarks.push_back(ratio_and_angle(pair));
  if (!scale.empty() && found.message != scale) found.message += ", so that " + scale;
  return found;
}

LayerRatios layer_ratios(const RoundPair& pair) {
  const std::vector<Gap>& gaps = pair.gradients_above_noise;
  std::set<const TensorKey*> differing;
  for (const Gap& each : pair.differing) differing.insert(each.key);
  std::vector<std::string> names;
  names.reserve(gaps.size());
  for (const Gap& each : gaps) names.push_back(each.second->process->spoken(each.second->name()));
  const double applied = ratio_of(gaps), unclipped = ratio_before_clipping(pair).value_or(applied);
  LayerRatios ratios{pair.step, distance_between(unclipped, 1) > distance_between(applied, 1) + kNarrowLosses};
  const bool all_differ = !describe_scale(pair).empty();
  for (const auto& [layer, members] : layers_of(names, kMostLayers)) {
    std::vector<Gap> own;
    own.reserve(members.size());
    for (const size_t index : members) own.push_back(gaps[index]);
    const auto differs = [&](const Gap& each) { return all_differ || differing.contains(each.key); };
    ratios.layers.push_back({layer, ratio_of(own) * (ratios.precede_clipping ? unclipped / applied : 1),
                             degrees_of(own), std::ranges::any_of(own, differs)});
  }
  return ratios;
}

}  // namespace gradblame::compare
