// A gradient as a few keyed linear combinations of its numbers. Sums and multiples of sketches are those of gradients.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "trace/audit.h"

namespace gradblame::ledger {

// What rounding may leave unexplained, relative to a gradient's length: in 32 bits, and with 16 anywhere on the way.
inline constexpr double kWideTolerance = 1e-4, kNarrowTolerance = 3e-2;

// With fewer numbers than this, a sketch fits too many things to tell them apart.
inline constexpr size_t kFewestTelling = 4;

struct Sketch {
  std::array<float, trace::kSketchSize> numbers{};
  uint8_t size = 0;  // 0 if it was not read.
  bool is_narrow = false;

  static Sketch of(const trace::AuditEntry& entry);
  static Sketch zero() { return {.size = trace::kSketchSize}; }  // As of a .grad that is None.

  bool is_usable() const;  // It was read, and is finite.
  bool is_zero() const { return size != 0 && length() == 0; }
  bool has_values() const { return is_usable() && !is_zero(); }
  bool is_telling() const { return has_values() && size >= kFewestTelling; }
  double length() const;
  double tolerance() const { return is_narrow ? kNarrowTolerance : kWideTolerance; }

  Sketch& operator+=(const Sketch& other);
};

double dot(const Sketch& one, const Sketch& other);
bool is_near(const Sketch& one, const Sketch& other, double tolerance);

// Any large number is within rounding of a whole one, so of those only powers of two count.
bool is_whole_number(double number, double tolerance);

// Solves `gram` x = `right`, where `gram` holds the products of some vectors. Those that are alike get equal shares.
std::vector<double> solve_normal_equations(std::vector<std::vector<double>> gram, std::vector<double> right);

// The factors with which `terms` add up to `sum`. Empty if none do.
std::vector<double> factors_of(const Sketch& sum, std::span<const Sketch* const> terms);

}  // namespace gradblame::ledger
