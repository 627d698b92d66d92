#include "runtime/values/scan.h"

#include <doctest/doctest.h>

#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <vector>

namespace gradblame::runtime {
namespace {

template <class Number>
void compare_with_a_plain_loop(FloatFormat format) {
  std::mt19937 random(1);
  const std::array<Number, 6> odd = {0, -Number(0), INFINITY, -INFINITY, NAN, -NAN};
  for (int round = 0; round < 500; ++round) {
    const int64_t parts = 1 + random() % 2, rows = random() % 5, columns = random() % 70, gap = random() % 3;
    const std::array<int64_t, 2> sizes = {rows, columns}, strides = {3 * columns + 1, gap};
    std::vector<Number> numbers(static_cast<size_t>(parts * (rows + 1) * (3 * columns + 1)));
    for (Number& number : numbers) number = std::normal_distribution<Number>()(random);
    numbers[random() % numbers.size()] = odd.at(random() % odd.size());
    double largest = 0;
    for (int64_t index = 0; index < rows * columns * parts; ++index) {
      const int64_t element = index / parts, place = element / columns * strides[0] + element % columns * gap;
      const double magnitude = std::abs(numbers[static_cast<size_t>(place * parts + index % parts)]);
      if (std::isnan(magnitude) || magnitude > largest) largest = magnitude;
    }
    const double found = largest_magnitude({numbers.data(), format, sizes, strides, parts});
    CHECK((found == largest || (std::isnan(found) && std::isnan(largest))));
  }
}

TEST_CASE("the scan finds the largest magnitude in any layout") {
  compare_with_a_plain_loop<float>(FloatFormat::Float);
  compare_with_a_plain_loop<double>(FloatFormat::Double);
}

TEST_CASE("the scan decodes both formats of 16 bits") {
  const auto half = [](uint16_t bits) { return largest_magnitude({&bits, FloatFormat::Half}); };
  CHECK(half(0x8000) == 0);
  CHECK(half(0x0001) == std::ldexp(1, -24));
  CHECK(half(0xBC00) == 1);
  CHECK(half(0x7BFF) == 65504);
  CHECK(std::isinf(half(0xFC00)));
  CHECK(std::isnan(half(0x7C01)));
  const auto brain = [](uint16_t bits) { return largest_magnitude({&bits, FloatFormat::BFloat}); };
  CHECK(brain(0xC040) == 3);
  CHECK(std::isinf(brain(0x7F80)));
  CHECK(std::isnan(brain(0xFFC0)));
}

TEST_CASE("the sum of bits wraps at the format's width, and sees the last number") {
  std::vector<float> numbers(37, -1.5F);
  numbers.back() = 2;
  const std::array<int64_t, 1> sizes = {37}, strides = {1};
  const auto mixed = [](float number) {
    const auto bits = std::bit_cast<uint32_t>(number);
    return bits * (2 * bits + 1);
  };
  const uint32_t expected = 36 * mixed(-1.5F) + mixed(2);
  CHECK(sum_of_bits({numbers.data(), FloatFormat::Float, sizes, strides}) == expected);
}

TEST_CASE("a step up and a step down do not cancel in the sum of bits") {
  const std::array<int64_t, 1> sizes = {19}, strides = {1};
  std::vector<uint16_t> numbers(19, 0x3F80);
  const auto sum = [&] { return sum_of_bits({numbers.data(), FloatFormat::BFloat, sizes, strides}); };
  const uint64_t before = sum();
  ++numbers.front();
  --numbers.back();
  CHECK(sum() != before);
}

}  // namespace
}  // namespace gradblame::runtime
