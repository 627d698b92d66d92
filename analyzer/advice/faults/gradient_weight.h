// Tokens, micro-batches, ranks or parameters that should weigh the same in a step do not.
#pragma once

#include <set>

#include "analyzer/advice/faults/habit_onset.h"
#include "analyzer/model/process.h"

namespace gradblame {

// The ratios of the largest weight to the smallest from which it is a note, and a warning. The second allows for
// rounding in a factor of 2.
inline constexpr double kLeastSpread = 1.1, kLargeSpread = 1.98;

// Of the largest coefficient. One that is smaller is lost in rounding, and counts as this.
inline constexpr double kLeastKnownShare = 1e-3;

double spread_of(const std::vector<double>& weights);  // 1 unless all are positive.

struct UnevenSum {
  ParameterList parameters;
  const Step* step;
  StackId stack;
  bool adds_again;  // Else it scales the sum so far.
  std::vector<double> coefficients;
};

struct MeanOfMeans {
  const Process* process;
  const Step* step;
  StackId stack;
  double spread, fewest, most;
  std::set<int> ranks{};
  bool has_micro_batches = false;
};

struct UndividedSum {
  enum class Of : uint8_t { MicroBatches, MicroBatchesTwice, Ranks, Group, GroupDividedByLess };
  Of of;
  const Process* process;
  StackId stack;
  size_t times;
  ParameterList parameters{};  // Of a group.
  StackId second_division = 0;
};

Finding describe(const Process& process, const UnevenSum& fault, HabitOnset onset, bool is_large);
Finding describe(const MeanOfMeans& fault, HabitOnset onset, bool is_large);
Finding describe(const UndividedSum& fault);

}  // namespace gradblame
