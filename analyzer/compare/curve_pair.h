// Compares the loss, the gradient's norm and the rate, which are all that is known of most steps.
#pragma once

#include "analyzer/compare/stages.h"

namespace gradblame::compare {

class CurvePair {
 public:
  CurvePair(const Curve& first, const Curve& second, int64_t shift, bool hold_same_parameters);

  const std::map<uint64_t, std::array<const CurvePoint*, 2>>& steps() const { return steps_; }

  // Where the sketches have agreed, a number that does not is only counted in another way, and is left out from then.
  std::optional<ValueDifference> compare(uint64_t step, bool sketches_agree, Drift& drift,
                                         std::map<std::string, double>& closeness);

  bool can_judge(const Drift& drift) const;  // Else rounding has grown too large.

 private:
  struct Quantity {
    const char* name;
    Stage stage;
    double wide_tolerance, narrow_tolerance;
    std::optional<float> (*of)(const CurvePoint&);
    bool is_compared = true;
    double largest_distance = 0, largest_number = 0;

    double tolerance(const Drift& drift) const;
  };

  std::array<const Process*, 2> processes_;
  std::map<uint64_t, std::array<const CurvePoint*, 2>> steps_;
  std::array<Quantity, 3> quantities_;
  bool compares_rates_;
};

}  // namespace gradblame::compare
