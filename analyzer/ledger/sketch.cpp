#include "analyzer/ledger/sketch.h"

#include <algorithm>
#include <cmath>

namespace gradblame::ledger {

Sketch Sketch::of(const trace::AuditEntry& entry) {
  if (entry.buffer == 0 && entry.has(trace::audit_flag::kIsGrad)) return zero();
  Sketch sketch{.size = static_cast<uint8_t>(entry.numbers.size()), .is_narrow = entry.has(trace::audit_flag::kNarrow)};
  std::ranges::copy(entry.numbers, sketch.numbers.begin());
  return sketch;
}

bool Sketch::is_usable() const { return size != 0 && std::isfinite(length()); }

double Sketch::length() const { return std::sqrt(dot(*this, *this)); }

Sketch& Sketch::operator+=(const Sketch& other) {
  for (size_t index = 0; index < numbers.size(); ++index) numbers[index] += other.numbers[index];
  size = std::min(size, other.size);
  is_narrow = is_narrow || other.is_narrow;
  return *this;
}

double dot(const Sketch& one, const Sketch& other) {
  double sum = 0;
  for (size_t index = 0; index < one.numbers.size(); ++index)
    sum += static_cast<double>(one.numbers[index]) * other.numbers[index];
  return sum;
}

bool is_near(const Sketch& one, const Sketch& other, double tolerance) {
  const double ones = dot(one, one), others = dot(other, other);
  return one.size != 0 && other.size != 0 &&
         ones + others - 2 * dot(one, other) <= tolerance * tolerance * std::max(ones, others);
}

bool is_whole_number(double number, double tolerance) {
  constexpr double kMostByChance = 0.25;
  const bool is_large = 2 * tolerance * number > kMostByChance;
  const double nearest = is_large ? std::exp2(std::round(std::log2(number))) : std::round(number);
  return std::abs(nearest - number) < tolerance * number;
}

// By Cholesky's factorisation, with the vectors scaled to length 1 and a ridge just above a float's rounding.
std::vector<double> solve_normal_equations(std::vector<std::vector<double>> gram, std::vector<double> right) {
  constexpr double kRidge = 1e-11;
  const size_t count = right.size();
  std::vector<double> lengths(count);
  for (size_t row = 0; row < count; ++row) lengths[row] = gram[row][row] > 0 ? std::sqrt(gram[row][row]) : 1;
  for (size_t row = 0; row < count; ++row) {
    right[row] /= lengths[row];
    for (size_t column = 0; column <= row; ++column) {
      double rest = gram[row][column] / (lengths[row] * lengths[column]);
      for (size_t earlier = 0; earlier < column; ++earlier) rest -= gram[row][earlier] * gram[column][earlier];
      gram[row][column] = column < row ? rest / gram[column][column] : std::sqrt(std::max(rest, 0.0) + kRidge);
      if (column < row) right[row] -= gram[row][column] * right[column];
    }
    right[row] /= gram[row][row];
  }
  for (size_t row = count; row-- > 0;) {
    for (size_t later = row + 1; later < count; ++later) right[row] -= gram[later][row] * right[later];
    right[row] /= gram[row][row];
  }
  for (size_t row = 0; row < count; ++row) right[row] /= lengths[row];
  return right;
}

std::vector<double> factors_of(const Sketch& sum, std::span<const Sketch* const> terms) {
  // One op rounds once, and so leaves less than a whole step does.
  constexpr double kOfOneNarrowOp = 1e-2;
  std::vector<std::vector<double>> gram;
  std::vector<double> right;
  bool is_narrow = sum.is_narrow;
  for (const Sketch* term : terms) {
    if (!term->is_usable()) return {};
    gram.emplace_back();
    for (const Sketch* other : terms) gram.back().push_back(dot(*term, *other));
    right.push_back(dot(*term, sum));
    is_narrow = is_narrow || term->is_narrow;
  }
  std::vector<double> factors = solve_normal_equations(std::move(gram), std::move(right));
  Sketch made{.size = sum.size};
  for (size_t term = 0; term < terms.size(); ++term) {
    for (size_t index = 0; index < made.numbers.size(); ++index)
      made.numbers[index] += static_cast<float>(factors[term] * terms[term]->numbers[index]);
  }
  return is_near(made, sum, is_narrow ? kOfOneNarrowOp : kWideTolerance) ? factors : std::vector<double>();
}

}  // namespace gradblame::ledger
