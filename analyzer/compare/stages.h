// Compares one round of two runs, stage by stage.
#pragma once

#include "analyzer/compare/distances.h"
#include "analyzer/compare/value_comparison.h"

namespace gradblame::compare {

using Stage = ValueDifference::Stage;
using DifferenceCause = ValueDifference::Cause;

// A difference is taken for rounding if it is at most so many times the largest one before it.
inline constexpr double kMostGrowth = 30;
// So many times the distance of the gradients that agreed is added to the tolerance of later ones.
inline constexpr double kGradientGrowth = 3;
// Under a tolerance above this, two runs would agree whatever they computed.
inline constexpr double kLargestTolerance = 0.5;

enum class Agreement : uint8_t { Unknown, Same, Other };  // A later one outweighs an earlier.

// What rounding has done in the steps that agreed.
struct Drift {
  size_t rounds = 0;
  bool starts_midway = false;  // One run has made steps before the first that both have.
  bool is_narrow = false;
  Agreement data = Agreement::Unknown;                         // Other if it was so in any round.
  double weights = 0, gradients = 0, updates = 0, losses = 0;  // The largest distances.
  std::map<TensorKey, double> gradient_of{};
  uint64_t last_step = 0;      // That was sketched.
  double after_last_step = 0;  // The weights' distance.
};

struct RoundPair {
  RoundPair(const Round& one, const Round& other, const Drift& so_far, uint64_t number);

  const Round &first, &second;
  const Drift& drift;
  uint64_t step;
  Gaps gradients;
  bool is_narrow;
  std::vector<Gap> all_weights;
  // Without the parameters whose gradients are all rounding, as a bias's before a batch norm. Adam moves them at
  // random.
  std::vector<Gap> gradients_above_noise, weights, updated;
  double weight_distance;  // Of `weights`.
  double gradient_tolerance;
  std::vector<Gap> differing;  // Gradients.

  const Round& run(size_t index) const { return index == 0 ? first : second; }
  bool gradients_differ() const { return !differing.empty(); }
};

const char* run_name(size_t index);     // "the first run"
std::string line_of(const Site& site);  // Its location, also in a library.
std::string percent(double share);
std::vector<std::string> names_of(std::span<const Gap> gaps);
std::string spoken_names(const Job& job, const std::vector<std::string>& names);

// weights.cpp. The frozen ones are those of each run's first round.
std::optional<ValueDifference> compare_weights(const RoundPair& pair, const Tensors& first_frozen,
                                               const Tensors& second_frozen);

// data.cpp
Agreement data_agreement(const Round& first, const Round& second);
ValueDifference describe_data(const RoundPair& pair);
bool is_same_digest(const SnapshotEntry& first, const SnapshotEntry& second);

// forward.cpp and derivatives.cpp. Both need runs that split a batch in the same way, and ran eagerly.
struct OpSearch {
  Agreement agreement = Agreement::Unknown;
  std::optional<ValueDifference> difference{};  // If its line is known.
};
OpSearch compare_forwards(const RoundPair& pair);
OpSearch compare_derivatives(const RoundPair& pair);

// rank_pair.cpp
bool split_alike(const Round& first, const Round& second);

// random.cpp
std::optional<ValueDifference::Place> first_draw(const Round& round, size_t run, bool of_data);
ValueDifference describe_draws(const RoundPair& pair, std::vector<ValueDifference::Place> draws, bool is_certain);
std::optional<ValueDifference> by_random_numbers(const RoundPair& pair);  // Where no op is known to differ.

// gradients.cpp. Where the gradients differ, this asks the stages before them why.
std::optional<ValueDifference> compare_gradients(const RoundPair& pair);
LayerRatios layer_ratios(const RoundPair& pair);

// updates.cpp
struct UpdateComparison {
  double distance = 0;  // The median parameter's.
  std::optional<ValueDifference> difference{};
};
UpdateComparison compare_updates(const RoundPair& pair);
std::optional<ValueDifference> compare_rates(const std::array<const Process*, 2>& processes,
                                             const std::array<const CurvePoint*, 2>& points);

}  // namespace gradblame::compare
