// The middle one of some numbers.
#pragma once

#include <algorithm>
#include <vector>

namespace gradblame {

// Of an even count, the upper of the two in the middle; of none, 0.
inline double median_of(std::vector<double> numbers) {
  if (numbers.empty()) return 0;
  const auto middle = numbers.begin() + std::ssize(numbers) / 2;
  std::ranges::nth_element(numbers, middle);
  return *middle;
}

}  // namespace gradblame
