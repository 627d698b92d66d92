// Finds the line at which two ranks parted, from the lines that each ran since they last agreed.
#pragma once

#include <optional>

#include "analyzer/blame/branch.h"

namespace gradblame {

// One rank from the last collective that paired up until the one that did not, or until its trace ends.
struct Stretch {
  const Process* process = nullptr;
  Ordinal first = 1, last = 0;
  StackId destination = 0;  // Of the call that did not pair; 0 if there was none.
};

struct Parting {
  bool first_is_taker = true;  // The taker made a call that the other passed over.
  Branch branch{};
};

Parting find_parting(const Stretch& first, const Stretch& second);

// Both stretches end in calls that paired up, but `skipper` went round its loop once more on the way. Finds what
// made it pass over the call in that round.
std::optional<Branch> find_skipped_round(const Stretch& taker, const Stretch& skipper);

}  // namespace gradblame
