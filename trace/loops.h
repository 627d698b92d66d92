// Finds the stretches of a sequence that are one period over and over.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace gradblame::trace {

struct Loop {
  size_t first = 0, period = 0, times = 0;

  size_t end() const { return first + period * times; }
  bool operator==(const Loop&) const = default;
};

// A reader must see a few of a loop's turns before it can skip the rest, so short ones are of no use.
inline constexpr size_t kTurnsRead = 3, kFewestTurns = 8;

// In order, and without overlap. Each starts at an item that `may_start`.
std::vector<Loop> find_loops(std::span<const uint32_t> items, const std::function<bool(uint32_t)>& may_start);

}  // namespace gradblame::trace
