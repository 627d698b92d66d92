// A training loop's different backwards, and the stretch of events around them.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// Backwards that one line starts are one turn, unless different optimizers follow them, as a GAN's players do.
struct Turns {
  struct Turn {
    size_t first_backward = 0;
    uint32_t optimizer = 0;  // The one that steps next; 0 unless it tells this turn from another.
  };

  explicit Turns(const Process& process);

  std::vector<Turn> turns;     // In the order that they first ran.
  std::vector<uint32_t> turn;  // By backward.
};

// "before the step of critic.*"; empty if the turn needs no such words.
std::string turn_phrase(const Process& process, const Turns::Turn& turn);

// Indices into Process::backwards: one pass through the turns.
struct Round {
  size_t first = 0, last = 0;
};
Round round_around(const Turns& turns, size_t backward);

// The events that a view of this round has to expand. They go back to `earliest`, unless that is 0.
struct EventSpan {
  Ordinal first = 1, last = 0;

  Ordinal length() const { return last > first ? last - first : 0; }
};
EventSpan span_of(const Process& process, Round round, Ordinal earliest = 0);

}  // namespace gradblame
