// Whether two jobs computed the same, but for rounding, and if not, what differs first.
#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

struct ValueDifference {
  enum class Stage : uint8_t { Weights, Data, Forward, Gradients, Update };  // In the order of cause.
  enum class Cause : uint8_t {
    Unknown,
    Parameters,
    SameShard,
    Random,
    Op,
    Scale,
    Derivative,
    AfterBackward,
    Rate,
    Optimizer,
    Settings,
    State
  };

  struct Place {
    std::string label;
    Site site;
    bool is_in_first = false;
  };

  Stage stage;
  Cause cause = Cause::Unknown;
  std::string message{};
  std::vector<std::string> parameters{};
  std::vector<Place> places{};  // The likeliest first.
  std::vector<std::string> remarks{}, fixes{};
  uint64_t step = 0;  // As the first run's curves number it.
};

constexpr auto words_for(ValueDifference::Stage) {
  return std::to_array<std::string_view>({"weights", "data", "forward", "gradients", "update"});
}

constexpr auto words_for(ValueDifference::Cause) {
  return std::to_array<std::string_view>({"unknown", "parameters", "same-shard", "random", "op", "scale", "derivative",
                                          "after-backward", "rate", "optimizer", "settings", "state"});
}

// The second run's gradient against the first's.
struct LayerRatio {
  std::string layer;
  double ratio, degrees;
  bool differs = false;
};

struct LayerRatios {
  uint64_t step = 0;
  bool precede_clipping = false;  // Else they are of what the optimizers read.
  std::vector<LayerRatio> layers{};
};

struct ValueComparison {
  std::vector<std::string> obstacles{};  // Why they cannot be compared.
  std::optional<ValueDifference> difference{};

  int64_t shift = 0;                          // The second run's step n is the first's n + shift.
  uint64_t first_step = 0, last_step = 0;     // Of those that agree; 0 if none does.
  std::vector<uint64_t> sketched_steps{};     // Among them: their weights, gradients and updates were compared.
  uint64_t steps_left_out = 0;                // Only one run has them.
  uint64_t steps_past_rounding = 0;           // Both have them, but rounding had grown too large to judge them.
  std::map<std::string, double> closeness{};  // By what was compared, the largest relative difference that passed.

  LayerRatios ratios{};  // In the last step whose sketches were compared.

  Outcome outcome() const { return outcome_of(difference.has_value(), !obstacles.empty()); }
};

ValueComparison compare_values(const Job& first, const Job& second);

}  // namespace gradblame
