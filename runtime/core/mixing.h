// Spreads a number's bits, so that a sum of such numbers tells one set from another, whatever their order.
#pragma once

#include <cstdint>

namespace gradblame::runtime {

inline constexpr uint64_t kMixingFactor = 0x9E3779B97F4A7C15ULL;  // 2^64 over the golden ratio.

inline uint64_t mixed(uint64_t number) {
  const uint64_t product = (number + 1) * kMixingFactor;
  return product ^ (product >> 29);
}

}  // namespace gradblame::runtime
