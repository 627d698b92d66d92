// Each micro-batch or rank divides its loss by its own count, so that a token of a short one weighs more.
#include <cmath>

#include "analyzer/advice/faults/gradient_weight.h"
#include "analyzer/ledger/reductions.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::LossOp;
using ledger::LossShare;

// A loss may be divided by its own size or by a deviation too, and those are no whole numbers.
bool is_count(const LossOp& op) {
  constexpr double kEpsilon = 0.01, kRounding = 1e-6;
  const double divisor = op.outer / op.inner;
  return op.is_reduction || std::abs(divisor - std::round(divisor)) < kEpsilon + kRounding * divisor;
}

// The op at the same place in each backward, if that divides by a count in all of them.
std::vector<const LossOp*> divisions_at(const std::vector<LossShare>& term, size_t ops_before) {
  std::vector<const LossOp*> divisions;
  for (const LossShare& each : term) {
    if (ops_before > static_cast<size_t>(each.op - each.backward->loss_ops.data())) return {};
    const LossOp& op = *(each.op - ops_before);
    const bool divides = ops_before == 0
                             ? op.is_mean
                             : !op.is_reduction && (ops::has(op.op, ops::Quotient) || ops::has(op.op, ops::Loss));
    if (!divides || !is_count(op)) return {};
    divisions.push_back(&op);
  }
  return divisions;
}

// The weights must differ because of the counts, and not by the program's own choice of factors.
std::optional<MeanOfMeans> own_counts_in(const std::vector<LossShare>& term, const Step* step) {
  std::vector<double> weights;
  weights.reserve(term.size());
  for (const LossShare& each : term) weights.push_back(each.token_weight());
  const double spread = spread_of(weights);
  if (spread < kLeastSpread) return std::nullopt;
  for (size_t ops_before = 0; ops_before < term[0].backward->loss_ops.size(); ++ops_before) {
    const std::vector<const LossOp*> divisions = divisions_at(term, ops_before);
    std::vector<double> counts, totals;
    for (size_t index = 0; index < divisions.size(); ++index) {
      counts.push_back(divisions[index]->outer / divisions[index]->inner);
      totals.push_back(weights[index] * counts.back());
    }
    if (divisions.empty() || spread_of(totals) > std::sqrt(spread)) continue;
    MeanOfMeans fault{term[0].share->process,  step, divisions[0]->stack, spread, std::ranges::min(counts),
                      std::ranges::max(counts)};
    for (const LossShare& each : term) fault.ranks.insert(each.share->process->rank);
    fault.has_micro_batches = term.size() > fault.ranks.size();
    return fault;
  }
  return std::nullopt;
}

}  // namespace

void find_uneven_tokens(const ledger::JobLedger& ledger, const JointSteps& steps, RuleResult& result) {
  const auto examine = [&](const ledger::JointStep& step) -> Sightings<MeanOfMeans, std::string> {
    const ledger::Account* account = step.main_account();
    if (account == nullptr || account->shares.size() < 2) return std::nullopt;
    std::map<std::string, MeanOfMeans> found;
    for (const auto& [line, term] : ledger::reductions_of(ledger, *account)) {
      if (const std::optional<MeanOfMeans> fault = own_counts_in(term, step.ranks[0]->step))
        found.try_emplace(fault->process->code.line_key(fault->stack), *fault);
    }
    return found;
  };
  for (const Habit<MeanOfMeans>& habit : find_habits(steps, examine)) {
    const auto is_large = [](const MeanOfMeans& each) { return each.spread >= kLargeSpread; };
    const bool is_mostly_large = habit.is_mostly(is_large);
    const MeanOfMeans& shown = is_mostly_large ? *std::ranges::find_if(habit.sightings, is_large) : habit.first();
    result.add(*shown.process, describe(shown, habit.onset, is_mostly_large), {.same_line = true});
  }
}

}  // namespace gradblame
