#include "runtime/values/scan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

namespace gradblame::runtime {
namespace {

constexpr int64_t kPrefetchedBytes = 4096;

struct Axis {
  int64_t size, stride;
};

template <class Bits>
Bits bits_at(const char* numbers, int64_t index) {
  Bits bits{};
  std::memcpy(&bits, numbers + index * static_cast<int64_t>(sizeof(Bits)), sizeof(Bits));
  return bits;
}

// Without their sign, the bits of floating-point numbers are ordered as integers are, with Inf and then NaN on top.
// `Lanes` is spelt out because not every compiler vectorises at -O2.
template <class Bits>
[[gnu::always_inline]] inline Bits largest_bits_inline(const char* numbers, int64_t count) {
  using Lanes [[gnu::vector_size(32)]] = Bits;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  constexpr int64_t kLanes = sizeof(Lanes) / sizeof(Bits);
  Bits largest = 0;
  int64_t index = 0;
  if (count >= 2 * kLanes) {
    Lanes even{}, odd{};
    index = count - count % (2 * kLanes);
    // From the end, which the op wrote last and is still in the cache, to the start, which the next op reads first.
    for (int64_t at = index - 2 * kLanes; at >= 0; at -= 2 * kLanes) {
      __builtin_prefetch(numbers + std::max<int64_t>(at * sizeof(Bits) - kPrefetchedBytes, 0));
      Lanes first, second;
      std::memcpy(&first, numbers + at * sizeof(Bits), sizeof(Lanes));
      std::memcpy(&second, numbers + (at + kLanes) * sizeof(Bits), sizeof(Lanes));
      first &= kMagnitude;
      second &= kMagnitude;
      even = even > first ? even : first;
      odd = odd > second ? odd : second;
    }
    even = even > odd ? even : odd;
    for (int64_t lane = 0; lane < kLanes; ++lane) largest = std::max<Bits>(largest, even[lane]);
  }
  for (; index < count; ++index) largest = std::max<Bits>(largest, bits_at<Bits>(numbers, index) & kMagnitude);
  return largest;
}

#ifdef __x86_64__
template <class Bits>
[[gnu::target("avx2")]] Bits largest_bits_with_avx2(const char* numbers, int64_t count) {
  return largest_bits_inline<Bits>(numbers, count);
}
#endif

template <class Bits>
Bits largest_bits(const char* numbers, int64_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return largest_bits_with_avx2<Bits>(numbers, count);
#endif
  return largest_bits_inline<Bits>(numbers, count);
}

template <class Visit>
void visit_axes(const char* first, std::span<const Axis> axes, int64_t run, const Visit& visit) {
  if (axes.empty()) return visit(first, run);
  for (int64_t index = 0; index < axes.back().size; ++index)
    visit_axes(first + index * axes.back().stride, axes.first(axes.size() - 1), run, visit);
}

// Calls `visit` with the start and the length of each run of adjacent numbers. What `expand` repeats is seen once.
template <class Bits, class Visit>
void for_each_run(const Strided& numbers, const Visit& visit) {
  const auto* first = static_cast<const char*>(numbers.first);
  if (numbers.sizes.size() == 1 && numbers.strides[0] == 1) return visit(first, numbers.sizes[0] * numbers.parts);
  constexpr int64_t kBytes = sizeof(Bits);
  std::vector<Axis> axes;
  for (size_t axis = 0; axis < numbers.sizes.size(); ++axis) {
    if (numbers.sizes[axis] == 0) return;
    if (numbers.sizes[axis] > 1 && numbers.strides[axis] != 0)
      axes.push_back({numbers.sizes[axis], numbers.strides[axis] * numbers.parts * kBytes});
  }
  std::ranges::sort(axes, {}, &Axis::stride);
  std::span<const Axis> outer = axes;
  int64_t run = numbers.parts;
  for (; !outer.empty() && outer[0].stride == run * kBytes; outer = outer.subspan(1)) run *= outer[0].size;
  visit_axes(first, outer, run, visit);
}

template <class Bits>
Bits largest_bits_of(const Strided& numbers) {
  Bits largest = 0;
  for_each_run<Bits>(numbers, [&](const char* first, int64_t count) {
    largest = std::max(largest, largest_bits<Bits>(first, count));
  });
  return largest;
}

template <class Bits>
uint64_t sum_of(const Strided& numbers) {
  using Lanes [[gnu::vector_size(16)]] = Bits;
  constexpr int64_t kLanes = sizeof(Lanes) / sizeof(Bits);
  Lanes sums{};
  Bits sum = 0;
  for_each_run<Bits>(numbers, [&](const char* first, int64_t count) {
    int64_t index = 0;
    for (Lanes next; index + kLanes <= count; index += kLanes) {
      std::memcpy(&next, first + index * sizeof(Bits), sizeof(Lanes));
      sums += next * (next + next + 1);
    }
    for (; index < count; ++index) {
      const uint64_t next = bits_at<Bits>(first, index);
      sum += static_cast<Bits>(next * (next + next + 1));
    }
  });
  for (int64_t lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// Partial sums let the compiler vectorise, and short blocks keep their rounding small.
template <class Bits, class Decode>
double sum_of_squares(const char* numbers, int64_t count, Decode decode) {
  constexpr int64_t kSums = 16, kBlock = 4096;
  double total = 0;
  int64_t index = 0;
  while (index + kSums <= count) {
    std::array<decltype(decode(Bits{})), kSums> sums{};
    for (const int64_t end = std::min(count, index + kBlock); index + kSums <= end; index += kSums) {
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < kSums; ++lane) {
        const auto number = decode(bits_at<Bits>(numbers, index + lane));
        sums[lane] += number * number;
      }
    }
    for (const double sum : sums) total += sum;
  }
  for (; index < count; ++index) {
    const double number = decode(bits_at<Bits>(numbers, index));
    total += number * number;
  }
  return total;
}

// Without its sign. Its bits, moved to where a float has them, lack only the difference of the exponents' biases.
float from_half(uint16_t bits) {
  constexpr uint32_t kHalfInfinity = 0x7C00, kFloatInfinity = 0x7F800000;
  constexpr int kMoreFractionBits = 13;
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t exponent = magnitude >= kHalfInfinity ? kFloatInfinity : 0;
  return std::bit_cast<float>((magnitude << kMoreFractionBits) | exponent) * 0x1p112F;
}

}  // namespace

double largest_magnitude(const Strided& numbers) {
  switch (numbers.format) {
    case FloatFormat::Double:
      return std::bit_cast<double>(largest_bits_of<int64_t>(numbers));
    case FloatFormat::Float:
      return std::bit_cast<float>(largest_bits_of<int32_t>(numbers));
    case FloatFormat::BFloat:
      return std::bit_cast<float>(int32_t{largest_bits_of<int16_t>(numbers)} << 16);
    case FloatFormat::Half:
      break;
  }
  return from_half(largest_bits_of<int16_t>(numbers));
}

double norm_of(const void* first, FloatFormat format, int64_t count) {
  const auto* numbers = static_cast<const char*>(first);
  const auto as_it_is = [](auto number) { return number; };
  switch (format) {
    case FloatFormat::Double:
      return std::sqrt(sum_of_squares<double>(numbers, count, as_it_is));
    case FloatFormat::Float:
      return std::sqrt(sum_of_squares<float>(numbers, count, as_it_is));
    case FloatFormat::BFloat:
      return std::sqrt(sum_of_squares<uint16_t>(
          numbers, count, [](uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }));
    case FloatFormat::Half:
      break;
  }
  return std::sqrt(sum_of_squares<uint16_t>(numbers, count, [](uint16_t bits) { return from_half(bits); }));
}

uint64_t sum_of_bits(const Strided& numbers) {
  if (numbers.format == FloatFormat::Double) return sum_of<uint64_t>(numbers);
  return numbers.format == FloatFormat::Float ? sum_of<uint32_t>(numbers) : sum_of<uint16_t>(numbers);
}

}  // namespace gradblame::runtime
