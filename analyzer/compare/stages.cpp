#include "analyzer/compare/stages.h"

#include <fmt/core.h>

namespace gradblame::compare {
namespace {

// Relative to the gradients' length, in 32 bits and with fewer.
constexpr double kWideGradients = 2e-3, kNarrowGradients = 5e-2;
// Weights that differ by d put some activations on the other side of a ReLU, which changes a gradient by about the
// root of d. Each further step is another chance for that, so only the first two are held to the least tolerance.
constexpr size_t kStrictRounds = 2;
constexpr double kFirstRootFactor = 3, kLaterRootFactor = 10, kLaterGradients = 2e-2;
constexpr double kOfOneParameter = 5;  // Times the tolerance of all.
// Below this share of the typical number of all gradients, one may be nothing but rounding.
constexpr double kWideNoise = 1e-4, kNarrowNoise = 2e-2;

double typical_number_of(std::span<const Gap> gaps) {
  double squares = 0, count = 0;
  for (const Gap& each : gaps) {
    squares += each.norm() * each.norm();
    count += static_cast<double>(each.first->count);
  }
  return count > 0 ? std::sqrt(squares / count) : 0;
}

}  // namespace

RoundPair::RoundPair(const Round& one, const Round& other, const Drift& so_far, uint64_t number)
    : first(one),
      second(other),
      drift(so_far),
      step(number),
      gradients(one.gradients, other.gradients),
      is_narrow(so_far.is_narrow || one.is_narrow || other.is_narrow),
      all_weights(Gaps(one.weights, other.weights).all) {
  const double floor = (is_narrow ? kNarrowNoise : kWideNoise) * typical_number_of(gradients.all);
  std::set<TensorKey> noise;
  for (const Gap& each : gradients.all) {
    if (each.typical_number() > 0 && each.typical_number() < floor && std::isfinite(each.distance))
      noise.insert(*each.key);
  }
  const auto without_noise = [&](std::vector<Gap> gaps) {
    std::erase_if(gaps, [&](const Gap& each) { return noise.contains(*each.key); });
    return gaps;
  };
  gradients_above_noise = without_noise(gradients.all);
  weights = without_noise(all_weights);
  updated = without_noise(Gaps(one.updated, other.updated).all);
  weight_distance = distance_of(weights);
  const bool is_strict = drift.rounds < kStrictRounds;
  gradient_tolerance = (is_narrow   ? kNarrowGradients
                        : is_strict ? kWideGradients
                                    : kLaterGradients) +
                       kGradientGrowth * drift.gradients +
                       (is_strict ? kFirstRootFactor : kLaterRootFactor) * std::sqrt(weight_distance);
  const double of_one =
      distance_of(gradients.all) > gradient_tolerance ? gradient_tolerance : kOfOneParameter * gradient_tolerance;
  std::ranges::copy_if(gradients_above_noise, std::back_inserter(differing),
                       [&](const Gap& each) { return each.distance > of_one; });
}

const char* run_name(size_t index) { return index == 0 ? "the first run" : "the second run"; }

std::string line_of(const Site& site) {
  return site.location() != nullptr ? Site{{*site.location()}}.brief() : site.brief();
}

std::string percent(double share) {
  return share >= 0.1 ? fmt::format("{:.0f}%", 100 * share) : fmt::format("{:.2g}%", 100 * share);
}

std::vector<std::string> names_of(std::span<const Gap> gaps) {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const Gap& each : gaps) {
    if (seen.insert(each.second->name()).second) names.push_back(each.second->name());
  }
  return names;
}

std::string spoken_names(const Job& job, const std::vector<std::string>& names) {
  return names.size() > 1 && names.size() == job.parameter_names().size() ? "all parameters"
                                                                          : listed(job.spoken(names));
}

}  // namespace gradblame::compare
