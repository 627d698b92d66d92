// Draws the loss, the gradient's norm and the rate over the steps, as SVG that page.css styles.
#pragma once

#include "analyzer/model/curves.h"

namespace gradblame {

struct ChartedRun {
  const Curve* curve;
  int64_t shift = 0;  // Added to its steps.
};

// One figure for each of the three that was read. Of two runs, both are in each. A marked step gets a line.
std::string charts_markup(const std::vector<ChartedRun>& runs, std::optional<uint64_t> marked_step);

}  // namespace gradblame
