#include "analyzer/ledger/fit.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "analyzer/ledger/median.h"

namespace gradblame::ledger {
namespace {

constexpr size_t kMostUnknowns = 72, kEquationsPerUnknown = 2, kMostOutliers = 8;
constexpr double kWorstOverTypical = 5;  // How far one parameter's residual may exceed the tolerance.
// One backward stands out if its coefficient is off by a quarter, and by so many standard deviations.
constexpr double kLeastDeparture = 0.25, kLeastZScore = 7;
constexpr double kMostOfNil = 0.3;
constexpr double kMostCancelled = 4;  // How much shorter than its terms a sum may be taken to be.
constexpr double kLeastGain = 2;      // By which more unknowns must shrink a residual that rounding may explain.

using Row = std::array<double, trace::kSketchSize>;

double row_dot(const Row& one, const Row& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
}

void add_to(Row& row, const Sketch& sketch, double factor) {
  for (size_t index = 0; index < row.size(); ++index) row[index] += factor * sketch.numbers[index];
}

Row row_of(const Sketch& sketch) {
  Row row{};
  add_to(row, sketch, 1);
  return row;
}

// Takes out the part along `direction`, and gives that part's factor.
double project_out(Row& row, const Row& direction) {
  const double square = row_dot(direction, direction), along = square > 0 ? row_dot(row, direction) / square : 0;
  for (size_t index = 0; index < row.size(); ++index) row[index] -= along * direction[index];
  return along;
}

// Which columns are taken to have one coefficient.
struct Hypothesis {
  std::vector<uint32_t> classes{};  // By column, from 0.
  uint32_t count = 1;
  bool has_carry = false;

  size_t unknowns() const { return count + (has_carry ? 1 : 0); }
};

struct Solution {
  Hypothesis hypothesis;
  std::vector<double> factors{};            // By class, then the carry's.
  std::vector<double> scales{}, lengths{};  // By equation, as the next two, which are divided by its length.
  std::vector<Row> sums{}, residuals{};
  double residual = 0, worst = 0;
  uint32_t outliers = 0;  // The last classes, of one column each.

  double factor_of(size_t column) const { return factors[hypothesis.classes[column]]; }
  // The coefficient of an outlier is known only to within about its inverse z-score.
  bool is_nil(size_t column) const {
    return hypothesis.classes[column] >= hypothesis.count - outliers &&
           std::abs(factor_of(column)) < kMostOfNil * typical();
  }
  double typical() const {
    return std::abs(std::ranges::max(std::span(factors).first(hypothesis.count - outliers), {},
                                     [](double each) { return std::abs(each); }));
  }
  bool is_within(double tolerance) const { return residual <= tolerance && worst <= kWorstOverTypical * tolerance; }
};

template <class Key>
Hypothesis classes_by(std::span<const Column> columns, bool has_carry, Key key) {
  Hypothesis hypothesis{.has_carry = has_carry};
  std::map<uint64_t, uint32_t> numbers;
  for (const Column& column : columns)
    hypothesis.classes.push_back(numbers.try_emplace(key(column), numbers.size()).first->second);
  hypothesis.count = numbers.size();
  return hypothesis;
}

// The simplest first.
std::vector<Hypothesis> hypotheses_for(std::span<const Column> columns, bool has_carry) {
  const auto alike = [](const Column&) { return 0; };
  std::vector<Hypothesis> all = {
      classes_by(columns, false, alike),
      classes_by(columns, has_carry, alike),
      classes_by(columns, has_carry, [](const Column& each) { return each.turn; }),
      classes_by(columns, has_carry, [](const Column& each) { return each.rank; }),
      classes_by(columns, has_carry, [](const Column& each) { return 2 * each.turn + (each.is_own ? 1 : 0); }),
      classes_by(columns, has_carry, [](const Column& each) { return uint64_t{each.rank} << 32 | each.turn; })};
  const auto is_same = [](const Hypothesis& one, const Hypothesis& other) {
    return one.classes == other.classes && one.has_carry == other.has_carry;
  };
  all.erase(std::unique(all.begin(), all.end(), is_same), all.end());
  return all;
}

class Solver {
 public:
  explicit Solver(std::span<const Equation* const> equations) : equations_(equations) {
    for (const Equation* each : equations) {
      double square = 0;
      for (const Sketch* arrival : each->arrivals) square += dot(*arrival, *arrival);
      weights_.push_back(square > 0 ? 1 / square : 0);
      freedom_ += each->applied.size - 1;  // One is spent on the parameter's own scale.
    }
  }

  bool can_solve(const Hypothesis& hypothesis) const {
    return hypothesis.unknowns() <= kMostUnknowns && freedom_ >= kEquationsPerUnknown * hypothesis.unknowns();
  }

  Solution solve(Hypothesis hypothesis) const {
    Solution solution{std::move(hypothesis)};
    std::vector<std::vector<Row>> terms;
    terms.reserve(equations_.size());
    for (const Equation* each : equations_) terms.push_back(terms_of(*each, solution.hypothesis));
    solution.factors = solution.hypothesis.unknowns() == 1 ? std::vector{1.0} : common_factors(terms);
    double squares = 0, numbers = 0;
    for (size_t index = 0; index < equations_.size(); ++index) {
      const double residual = add_residual(solution, *equations_[index], terms[index]);
      solution.worst = std::max(solution.worst, residual);
      squares += residual * residual * equations_[index]->applied.size;
      numbers += equations_[index]->applied.size;
    }
    solution.residual = std::sqrt(squares / numbers);
    return solution;
  }

  // Gives the columns that stand out a coefficient of their own. One of a thousand hardly shows in the residual's
  // length, but the residual then points along it.
  Solution with_outliers(Solution solution) const {
    for (size_t round = 0; round < kMostOutliers && !solution.is_within(kWideTolerance); ++round) {
      const std::optional<size_t> outlier = outlier_of(solution);
      if (!outlier) break;
      Hypothesis finer = solution.hypothesis;
      finer.classes[*outlier] = finer.count++;
      if (!can_solve(finer)) break;
      solution = solve(std::move(finer));
      solution.outliers = round + 1;
    }
    return solution;
  }

 private:
  static std::vector<Row> terms_of(const Equation& equation, const Hypothesis& hypothesis) {
    std::vector<Row> terms(hypothesis.unknowns());
    for (size_t column = 0; column < equation.arrivals.size(); ++column)
      add_to(terms[hypothesis.classes[column]], *equation.arrivals[column], 1);
    if (hypothesis.has_carry && equation.carried.is_usable()) terms.back() = row_of(equation.carried);
    return terms;
  }

  // Those that bring each parameter's sum closest to the direction of what was applied.
  std::vector<double> common_factors(const std::vector<std::vector<Row>>& terms) const {
    const size_t unknowns = terms[0].size();
    std::vector<std::vector<double>> gram(unknowns, std::vector<double>(unknowns));
    std::vector<double> along(unknowns);
    for (size_t index = 0; index < equations_.size(); ++index) {
      const Row applied = row_of(equations_[index]->applied);
      const double length = std::sqrt(row_dot(applied, applied) * weights_[index]);
      std::vector<Row> across = terms[index];
      for (size_t row = 0; row < unknowns; ++row) {
        along[row] += project_out(across[row], applied) * length;
        for (size_t column = 0; column <= row; ++column)
          gram[row][column] += row_dot(across[row], across[column]) * weights_[index];
      }
    }
    // Where one term alone is the answer, it has no part across. This keeps its row from being empty.
    for (size_t row = 0; row < unknowns; ++row) {
      for (size_t column = 0; column <= row; ++column)
        gram[row][column] += along[row] * along[column] / equations_.size();
    }
    return solve_normal_equations(std::move(gram), std::move(along));
  }

  // Relative to the sum, or to its terms where those cancel.
  static double add_residual(Solution& solution, const Equation& equation, const std::vector<Row>& terms) {
    Row sum{}, residual = row_of(equation.applied);
    for (size_t term = 0; term < terms.size(); ++term) {
      for (size_t index = 0; index < sum.size(); ++index) sum[index] += solution.factors[term] * terms[term][index];
    }
    const double scale = project_out(residual, sum);
    double of_terms = 0;
    for (size_t column = 0; column < equation.arrivals.size(); ++column)
      of_terms +=
          std::pow(scale * solution.factor_of(column), 2) * dot(*equation.arrivals[column], *equation.arrivals[column]);
    const double length =
        std::max(equation.applied.length(), std::min(std::sqrt(of_terms), kMostCancelled * equation.applied.length()));
    for (double& each : residual) each /= length;
    for (double& each : sum) each *= scale / length;
    solution.scales.push_back(scale);
    solution.lengths.push_back(length);
    solution.sums.push_back(sum);
    solution.residuals.push_back(residual);
    return std::sqrt(row_dot(residual, residual));
  }

  std::optional<size_t> outlier_of(const Solution& solution) const {
    double unexplained = 0;
    for (const Row& each : solution.residuals) unexplained += row_dot(each, each);
    const double typical = solution.typical();
    std::optional<size_t> found;
    double highest = kLeastZScore;
    for (size_t column = 0; column < solution.hypothesis.classes.size(); ++column) {
      double along = 0, square = 0;
      for (size_t index = 0; index < equations_.size(); ++index) {
        Row arrival{};
        add_to(arrival, *equations_[index]->arrivals[column], solution.scales[index] / solution.lengths[index]);
        project_out(arrival, solution.sums[index]);
        along += row_dot(arrival, solution.residuals[index]);
        square += row_dot(arrival, arrival);
      }
      if (square == 0 || std::abs(along / square) < kLeastDeparture * typical) continue;
      const double explained = along * along / square;
      const double score = std::sqrt(explained * freedom_ / std::max(unexplained - explained, 0.0));
      if (score > highest) std::tie(found, highest) = std::pair(column, score);
    }
    return found;
  }

  std::span<const Equation* const> equations_;
  std::vector<double> weights_;  // So that all parameters count alike.
  size_t freedom_ = 0;
};

Fit fit_from(const Solution& solution, std::span<const Equation* const> equations) {
  constexpr double kSameScale = 0.05;
  const double scale = median_of(solution.scales);
  Fit fit{.coefficients = {}, .residual = solution.residual};
  for (size_t column = 0; column < solution.hypothesis.classes.size(); ++column)
    fit.coefficients.push_back(solution.is_nil(column) ? 0 : scale * solution.factor_of(column));
  double carried_part = 0;
  for (size_t index = 0; index < equations.size(); ++index) {
    if (!equations[index]->applied.is_telling()) continue;
    fit.has_one_scale = fit.has_one_scale && std::abs(solution.scales[index] / scale - 1) < kSameScale;
    const double carried = solution.factors.back() * solution.scales[index] * equations[index]->carried.length();
    carried_part = std::max(carried_part, std::abs(carried) / solution.lengths[index]);
  }
  if (solution.hypothesis.has_carry && carried_part > kWorstOverTypical * std::max(solution.residual, kWideTolerance))
    fit.carry = scale * solution.factors.back();
  return fit;
}

}  // namespace

std::optional<Fit> fit_step(std::span<const Equation* const> equations, std::span<const Column> columns) {
  const Solver solver(equations);
  const bool has_carry =
      std::ranges::any_of(equations, [](const Equation* each) { return each->carried.has_values(); });
  std::vector<Solution> solutions;
  for (Hypothesis& hypothesis : hypotheses_for(columns, has_carry)) {
    if (!solver.can_solve(hypothesis)) continue;
    solutions.push_back(solver.solve(std::move(hypothesis)));
    if (solutions.back().is_within(kWideTolerance)) return fit_from(solutions.back(), equations);
  }
  // A collective may round to 16 bits unseen, so the tensors' own types do not say which tolerance holds.
  for (const Solution& each : solutions) {
    const Solution refined = solver.with_outliers(each);
    const bool is_gain = &each == solutions.data() || refined.residual * kLeastGain < solutions[0].residual;
    if (is_gain && refined.is_within(kNarrowTolerance)) return fit_from(refined, equations);
  }
  return std::nullopt;
}

bool is_plain_sum(const Equation& equation) {
  const std::array one{&equation};
  return equation.applied.is_telling() &&
         Solver(one).solve({std::vector<uint32_t>(equation.arrivals.size())}).is_within(kNarrowTolerance);
}

}  // namespace gradblame::ledger
