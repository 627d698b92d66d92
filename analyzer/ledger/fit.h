// Finds with what coefficient each backward entered a step. It tests a few simple hypotheses in turn, as solving for
// every coefficient fails where there are more backwards than numbers, and in 16 bits.
#pragma once

#include <optional>

#include "analyzer/ledger/sketch.h"

namespace gradblame::ledger {

// One backward of one rank.
struct Column {
  uint32_t rank = 0, turn = 0;  // The turn counts that rank's backwards in the step.
  bool is_own = false;          // Its rank is one of those that applied the sum.
};

// One parameter's.
struct Equation {
  Sketch applied, carried;
  std::vector<const Sketch*> arrivals;  // By column.
};

// Each parameter may have been scaled by a factor of its own, as by a clip for each group. These are the median's.
struct Fit {
  std::vector<double> coefficients;  // By column.
  double carry = 0;                  // Of what was there before the first backward.
  double residual = 0;               // Relative to the length of the applied gradients.
  bool has_one_scale = true;
};

// Nothing if the applied gradients are no sum of the arrivals, or if too few numbers tell.
std::optional<Fit> fit_step(std::span<const Equation* const> equations, std::span<const Column> columns);

bool is_plain_sum(const Equation& equation);  // Up to a factor.

}  // namespace gradblame::ledger
