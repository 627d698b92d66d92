// Finds where two runs' values part, without pairing their ops: one may compute in three what the other does in one.
//
// A value is matched if the other run has the same one anywhere. An unmatched one is harmless if every way from it
// to an end passes a matched one. The earliest of the rest is where the runs part.
#pragma once

#include <functional>

#include "analyzer/compare/distances.h"

namespace gradblame::compare {

class ValueSet {
 public:
  explicit ValueSet(std::vector<Measured> values);
  double distance_to(const Measured& value, double at_most) const;  // Infinite if none is that near.

 private:
  std::vector<Measured> values_;
};

ValueSet values_of(const RankValues& rank, SnapshotRole role);

struct Parting {
  bool has_ends = false;  // Else nothing was compared.
  bool differs = false;
  const SnapshotEntry* entry = nullptr;  // Null if they part gradually, or where values were not read.
};

// The ends are the values of which no other is made, as far as `is_end` wants them.
Parting find_parting(const RankValues& rank, SnapshotRole role, const ValueSet& others, double tolerance,
                     const std::function<bool(const SnapshotEntry&)>& is_end);

}  // namespace gradblame::compare
