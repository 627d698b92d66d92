// Sorts the ranks by the call that each made at one place in a channel, and compares those calls.
#pragma once

#include "analyzer/collectives/waits.h"

namespace gradblame {

// Ranks that did the same at the point in question.
struct RankGroup {
  const Lane* lane = nullptr;
  const Collective* call = nullptr;  // Null if they made no further call.
  std::vector<int> ranks{};

  const Process& process() const { return *lane->process; }
};

std::vector<RankGroup> rank_groups_at(const Channel& channel, uint64_t number,
                                      const Waits& waits);  // The largest first.

// Calls of equal size pair up even if they are different calls, so the ranks may have parted earlier.
uint64_t first_of_different_lines(const Lane& one, const Lane& other, uint64_t number);

bool made_call_before(const RankGroup& skipper, const RankGroup& runner);
std::vector<std::string> parameters_in_dispute(const RankGroup& runner, const RankGroup& skipper, bool same_line);

}  // namespace gradblame
