// How far apart two runs' tensors are. Each distance is relative to the longer of the two.
#pragma once

#include <span>

#include "analyzer/compare/rounds.h"

namespace gradblame::compare {

double distance_between(double first, double second);

// From the sketches and the norms. 0 if one was not read; infinite if only one is finite, or their sizes differ.
double distance_between(const Measured& first, const Measured& second, double factor_of_first = 1);

// At least the length that its norm leads to expect: a sample of small numbers has the rounding of the large ones.
double scale_of_sketch(const Measured& tensor);
double norm_of(const Measured& tensor);  // Estimated from the sketch if it was not read.

// One parameter's tensor in both runs.
struct Gap {
  const TensorKey* key;
  const ParameterTensor *first, *second;
  double distance;

  double norm() const { return std::max(norm_of(*first), norm_of(*second)); }
  double typical_number() const { return norm() / std::sqrt(static_cast<double>(std::max<uint64_t>(first->count, 1))); }
};

struct Gaps {
  Gaps(const Tensors& first, const Tensors& second);

  std::vector<Gap> all;  // In the order of the first run's parameters.
  std::array<std::vector<const ParameterTensor*>, 2> unpaired;
};

// These take the tensors together, as one vector.
double distance_of(std::span<const Gap> gaps, double factor_of_first = 1);
double ratio_of(std::span<const Gap> gaps);  // The second's length over the first's.
double degrees_of(std::span<const Gap> gaps);

const ParameterTensor* find_tensor(const Tensors& tensors, const TensorKey& key);  // Or that of any rank.
Measured change_between(const Measured& before, const Measured& after);

}  // namespace gradblame::compare
