// Reads floating-point numbers in the host's memory by their bits. Needs no torch.
#pragma once

#include <cstdint>
#include <span>

namespace gradblame::runtime {

enum class FloatFormat : uint8_t { Double, Float, Half, BFloat };

struct Strided {
  const void* first = nullptr;
  FloatFormat format = FloatFormat::Float;
  std::span<const int64_t> sizes{}, strides{};  // In elements.
  int64_t parts = 1;                            // 2 for complex numbers.
};

// NaN if there is one, and 0 if there are no numbers.
double largest_magnitude(const Strided& numbers);

// The Euclidean norm of `count` adjacent numbers.
double norm_of(const void* first, FloatFormat format, int64_t count);

// The sum of their bit patterns, wrapped to the format's width, which a device can compute too. Each
// pattern b counts as b * (2b + 1), so that one number's step up and another's step down do not cancel.
uint64_t sum_of_bits(const Strided& numbers);

}  // namespace gradblame::runtime
