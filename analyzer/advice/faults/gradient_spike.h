#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

struct Spike {
  const Curve* curve;
  const CurvePoint* peak;
  double usual_norm;
  std::optional<double> usual_loss;

  double norm() const { return peak->norm.value_or(0); }
  double factor() const { return norm() / usual_norm; }
};

// The gradient's norm was far above that of the steps before and after.
struct GradientSpikeFault {
  Spike largest;
  std::vector<uint64_t> steps{};  // Of all spikes.
  // The backward of the largest whose gradients were furthest above the usual ones, if any stood out.
  const Surge* surge = nullptr;
  std::vector<int> ranks{};         // On which one did.
  size_t surges = 0;                // On the rank of `surge`, in that step.
  std::vector<size_t> backwards{};  // Those of the step, on that rank.
};

Finding describe(const Job& job, const Process& process, const GradientSpikeFault& fault);

}  // namespace gradblame
