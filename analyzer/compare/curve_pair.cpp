#include "analyzer/compare/curve_pair.h"

#include <fmt/core.h>

namespace gradblame::compare {
namespace {

// A number that has fallen towards zero keeps the rounding of those that it is the difference of.
constexpr double kLeastShareOfLargestNumber = 1e-2;
constexpr double kWideLoss = 1e-3, kNarrowLoss = 2e-2, kWideNorm = 5e-2, kNarrowNorm = 0.15;

}  // namespace

CurvePair::CurvePair(const Curve& first, const Curve& second, int64_t shift, bool hold_same_parameters)
    : processes_{first.process, second.process},
      quantities_{{{"loss", Stage::Forward, kWideLoss, kNarrowLoss, [](const CurvePoint& each) { return each.loss; }},
                   {"gradient norm", Stage::Gradients, kWideNorm, kNarrowNorm,
                    [](const CurvePoint& each) { return each.norm; }, hold_same_parameters},
                   {"clipped norm", Stage::Gradients, kWideNorm, kNarrowNorm,
                    [](const CurvePoint& each) { return each.applied_norm(); }, hold_same_parameters}}},
      compares_rates_(hold_same_parameters) {
  for (const CurvePoint& each : first.points)
    steps_.try_emplace(each.step, std::array<const CurvePoint*, 2>{&each, nullptr});
  for (const CurvePoint& each : second.points) {
    const auto found = steps_.find(each.step + static_cast<uint64_t>(shift));
    if (found != steps_.end() && found->second[1] == nullptr) found->second[1] = &each;
  }
  std::erase_if(steps_, [](const auto& each) { return each.second[1] == nullptr; });
}

double CurvePair::Quantity::tolerance(const Drift& drift) const {
  // In 16 bits the differences are large from the start, and grow more slowly.
  constexpr double kNarrowGrowth = 5;
  const double seen = std::max({largest_distance, drift.weights, stage == Stage::Forward ? 0 : drift.losses});
  return drift.is_narrow ? narrow_tolerance + kNarrowGrowth * seen : wide_tolerance + kMostGrowth * seen;
}

bool CurvePair::can_judge(const Drift& drift) const {
  return std::ranges::any_of(quantities_, [&](const Quantity& each) {
    return each.is_compared && each.tolerance(drift) <= kLargestTolerance;
  });
}

std::optional<ValueDifference> CurvePair::compare(uint64_t step, bool sketches_agree, Drift& drift,
                                                  std::map<std::string, double>& closeness) {
  const auto found = steps_.find(step);
  if (found == steps_.end()) return std::nullopt;
  for (Quantity& each : quantities_) {
    const std::optional<float> first = each.of(*found->second[0]), second = each.of(*found->second[1]);
    if (!first || !second || !each.is_compared || each.tolerance(drift) > kLargestTolerance) continue;
    const double size = std::max(std::abs(*first), std::abs(*second));
    double distance = distance_between(*first, *second);
    if (std::isfinite(distance) && std::isfinite(size)) {
      each.largest_number = std::max(each.largest_number, size);
      if (size > 0) distance *= std::min(1.0, size / (kLeastShareOfLargestNumber * each.largest_number));
    }
    if (distance > each.tolerance(drift) && !sketches_agree)
      return ValueDifference{.stage = each.stage,
                             .message = fmt::format("the {} is {:.5g} in the first run, and {:.5g} in the second",
                                                    each.name, *first, *second)};
    if (distance > each.tolerance(drift) && drift.rounds <= 1) {
      each.is_compared = false;
      continue;
    }
    each.largest_distance = std::max(each.largest_distance, distance);
    if (each.stage == Stage::Forward) drift.losses = std::max(drift.losses, distance);
    double& largest = closeness[each.stage == Stage::Forward ? "losses" : "gradient norms"];
    largest = std::max(largest, distance);
  }
  return compares_rates_ ? compare_rates(processes_, found->second) : std::nullopt;
}

}  // namespace gradblame::compare
