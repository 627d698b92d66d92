// Finds the line at which two ranks parted, from the lines that each ran since they last agreed.
#pragma once

#include <optional>

#include "analyzer/control/branch.h"
#include "analyzer/control/route.h"

namespace gradblame {

struct Side {
  Stretch stretch;
  bool call_paired_before = false;  // Its last call is one that it has made before, and that found partners then.
};

struct Parting {
  enum class Type : uint8_t {
    Branch,       // The skipper passed over the call.
    LeftLoop,     // The skipper has left a loop that the runner is still in.
    DroppedRound  // It has left the loop because it must have passed over the call in an earlier round.
  };
  bool first_is_runner = true;  // The runner made a call that the other did not.
  Branch branch{};
  Type type = Type::Branch;
};

Parting find_parting(const Side& first, const Side& second);

// Both stretches end in calls that paired up, but `skipper` went round its loop once more on the way. Finds what
// made it pass over the call in that round.
std::optional<Branch> find_skipped_round(const Stretch& runner, const Stretch& skipper);

}  // namespace gradblame
