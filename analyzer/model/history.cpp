#include "analyzer/model/history.h"

#include <algorithm>

namespace gradblame {

void Answers::add(bool is_yes, uint32_t backward) {
  if (is_yes) {
    ++yes;
    first_yes = std::min(first_yes, backward);
    last_yes = backward;
    if (final_no.first < backward) longest_pause = std::max(longest_pause, backward - final_no.first);
    final_no = {};
    return;
  }
  ++no;
  first_no = std::min(first_no, backward);
  final_no = {std::min(final_no.first, backward), backward, final_no.observations + 1};
}

bool Answers::has_stopped(uint64_t fewest_observations) const {
  constexpr uint64_t kTimesLongestPause = 3;
  return yes > 0 && final_no.observations >= fewest_observations &&
         final_no.backwards() > kTimesLongestPause * longest_pause;
}

void Trend::add(uint32_t exponent) {
  if (exponent == 0) return;
  if (first == 0) first = exponent;
  highest = std::max(highest, last = exponent);
}

}  // namespace gradblame
