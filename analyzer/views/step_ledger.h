// The ledger of one step, for people: ratios and lines, and never a sketch.
#pragma once

#include <functional>

#include "analyzer/model/job.h"

namespace gradblame {

struct StepLedger {
  struct Cell {
    std::string weight;  // "1/8"; empty if that rank had no such backward.
    bool is_usual = true;

    bool operator==(const Cell&) const = default;
  };
  struct Row {
    std::string ranks;
    std::vector<Cell> cells;
  };
  struct Link {
    std::string factor, label;
    Site site;
  };

  std::string title, summary;
  std::vector<std::string> columns{};  // The numbers of the backwards in the step. Empty where the step is no sum.
  std::vector<Row> rows{};
  std::vector<Link> chain{};  // From the loss to the step, on the first rank.
};

// One for each optimizer that steps a parameter whose name is `wanted`.
std::vector<StepLedger> step_ledgers(const Job& job, const std::function<bool(const std::string&)>& wanted);

}  // namespace gradblame
