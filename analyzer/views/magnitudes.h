// The size of each parameter's gradient over the run, at steps spaced ever wider.
#pragma once

#include "analyzer/views/parameter_table.h"

namespace gradblame {

struct Magnitudes {
  // A cell is the binary exponent of the gradient's largest entry over all ranks, or one of these. They are ordered so
  // that the largest cell stands for several.
  static constexpr int kNoSample = -3000, kZero = -2000, kNonFinite = 2000;

  static constexpr const char* kWhichGradient =
      "It is the gradient of one backward, before accumulation, averaging and clipping, and with any loss scale.";

  struct Row {
    std::string label;
    std::vector<int> cells;
  };

  std::vector<uint64_t> steps{};  // The last step of each column.
  std::vector<Row> rows{};        // Empty if values were not checked.
};

// One row for each entry of the table.
Magnitudes magnitudes_of(const Job& job, const ParameterTable& table);

// Only these entries, joined by module until they fit. Rows without a sample are left out.
Magnitudes by_layer(const Magnitudes& all, const std::vector<size_t>& entries, size_t most_rows);

}  // namespace gradblame
