// Skips the turns of a loop. Once two turns have changed everything by the same amounts, so will all that follow.
#pragma once

#include <deque>

#include "analyzer/model/process_builder.h"

namespace gradblame {

// The end of a sequence, which the events of the next turn may still change.
template <class Element>
struct Unsettled {
  size_t size = 0;  // Of the whole.
  std::vector<Element> elements{};

  static constexpr std::tuple kCounters{&Unsettled::size, &Unsettled::elements};
  bool operator==(const Unsettled&) const = default;
};

class LoopSkipper {
 public:
  LoopSkipper(Process& process, BuildState& state) : process_(process), state_(state) {}

  // A trace::Trace::LoopVisitor. If it says yes, the process and the state are as after the loop's last turn.
  bool skips(uint64_t turns_done, uint64_t turns_left);

 private:
  struct AfterTurn {
    Totals totals;
    BuildState state;
    Unsettled<Backward> backwards{};
    Unsettled<Step> steps{};
    Unsettled<Reduction> reductions{};
    Unsettled<Collective> collectives{};
    Unsettled<OldGraphs> old_graphs{};

    static constexpr std::tuple kCounters{&AfterTurn::totals,    &AfterTurn::state,      &AfterTurn::backwards,
                                          &AfterTurn::steps,     &AfterTurn::reductions, &AfterTurn::collectives,
                                          &AfterTurn::old_graphs};
    bool operator==(const AfterTurn&) const = default;
  };

  template <class Visit>
  void for_each_sequence(Visit visit);
  void note_turn();

  Process& process_;
  BuildState& state_;
  std::deque<AfterTurn> turns_;
};

}  // namespace gradblame
