#include "trace/loops.h"

#include <algorithm>

namespace gradblame::trace {
namespace {

constexpr size_t kLongestPeriod = 4096, kMostPeriodsTried = 64;
constexpr size_t kMissesPerStride = 8, kLongestStride = 64;

// `compared` is raised to the most items that any period took to refute.
Loop best_loop_at(std::span<const uint32_t> items, size_t first, size_t& compared) {
  const std::span<const uint32_t> rest = items.subspan(first);
  const size_t longest = std::min(kLongestPeriod, rest.size() / kFewestTurns);
  Loop best{first};
  for (size_t period = 1, tried = 0; period <= longest && tried < kMostPeriodsTried; ++period) {
    if (rest[period] != rest[0]) continue;
    ++tried;
    const size_t wanted = std::max(kFewestTurns, best.times + 1);
    // To win, a longer period has to go on where the best so far ends.
    const size_t last = std::max(best.period * best.times, period);
    if (period * wanted > rest.size() || rest[last] != rest[last - period]) continue;
    const auto end = std::mismatch(rest.begin() + static_cast<ptrdiff_t>(period), rest.end(), rest.begin()).first;
    const auto length = static_cast<size_t>(end - rest.begin());
    compared = std::max(compared, length - period);
    if (length / period >= wanted) best = {first, period, length / period};
  }
  return best;
}

// Adds the loop, or those that lie in each of its turns, whichever lets more be skipped.
void add_cheaper(const Loop& outer, const std::vector<Loop>& inner, std::vector<Loop>& loops) {
  size_t skipped = 0;
  for (const Loop& each : inner) skipped += each.period * (each.times - kTurnsRead);
  if (skipped * outer.times <= outer.period * (outer.times - kTurnsRead)) return loops.push_back(outer);
  for (size_t first = outer.first; first < outer.end(); first += outer.period) {
    for (const Loop& each : inner) loops.push_back({first + each.first, each.period, each.times});
  }
}

}  // namespace

std::vector<Loop> find_loops(std::span<const uint32_t> items, const std::function<bool(uint32_t)>& may_start) {
  std::vector<Loop> loops;
  for (size_t first = 0, misses = 0; first < items.size();) {
    if (!may_start(items[first])) {
      ++first;
      continue;
    }
    size_t compared = 0;
    const Loop loop = best_loop_at(items, first, compared);
    if (loop.times > 0) add_cheaper(loop, find_loops(items.subspan(first, loop.period), may_start), loops);
    misses = loop.times > 0 ? 0 : misses + 1;
    // Ever larger strides keep the time linear where nothing repeats. A loop that is entered late is still found.
    const size_t stride =
        misses < kMissesPerStride ? 1 : std::min(misses / kMissesPerStride, kLongestStride) + compared / kFewestTurns;
    first = loop.times > 0 ? loop.end() : first + stride;
  }
  return loops;
}

}  // namespace gradblame::trace
