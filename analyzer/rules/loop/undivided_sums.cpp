// A whole step, or a group of its parameters, is as many times too long or short as there are micro-batches or ranks. A
// rate or an adaptive optimizer may make up for that, so these are notes.
#include <cmath>

#include "analyzer/advice/faults/gradient_weight.h"
#include "analyzer/collectives/alignment.h"
#include "analyzer/ledger/reductions.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::Account;
using ledger::Change;
using ledger::LossShare;

bool is_about(double number, double wanted) {
  constexpr double kClose = 0.02;
  return std::abs(number / wanted - 1) < kClose;
}

// Where they are the same, the ranks compute one loss together, and their gradients are meant to add up.
bool have_own_losses(const ledger::JobLedger& ledger, const Account& account) {
  std::map<const Process*, std::optional<float>> last;
  for (const ledger::Share& each : account.shares)
    last[each.process] = ledger.of(*each.process).backward(each.backward).loss_digest;
  return std::ranges::any_of(last,
                             [&](const auto& each) { return each.second && each.second != last.begin()->second; });
}

StackId last_exchange(const Account& account) {
  StackId found = 0;
  for (const Change& each : account.example().changes) {
    if (each.is_on_path && each.stack != 0 && each.kind == Change::Kind::Exchanged) found = each.stack;
  }
  return found;
}

// The lines that divide the loss by `count`, the last first.
std::vector<StackId> divisions_by(const ledger::AuditedBackward& backward, size_t count) {
  std::vector<StackId> lines;
  for (const ledger::LossOp& op : backward.loss_ops) {
    if (!op.is_reduction && is_about(op.outer / op.inner, static_cast<double>(count))) lines.push_back(op.stack);
  }
  return lines;
}

std::optional<UndividedSum> undivided_means(const ledger::JobLedger& ledger, const ledger::JointStep& step,
                                            const Account& account, const std::vector<LossShare>& term) {
  constexpr double kLeastOfMain = 0.75;  // Label smoothing takes a part of the main term's weight.
  const auto is_own = [&](const LossShare& each) { return each.share->process == &account.process(); };
  const auto own = static_cast<size_t>(std::ranges::count_if(term, is_own));
  if (own == 0 || !term[0].op->is_mean || term[0].op->outer <= term[0].op->inner) return std::nullopt;
  double total = 0;
  for (const LossShare& each : term) total += each.weight();
  total /= ledger::clipping_factor(account);
  const auto is_total = [&](size_t count) {
    return is_about(total, static_cast<double>(count)) ||
           (total < static_cast<double>(count) && total > kLeastOfMain * static_cast<double>(count));
  };
  const LossShare& first = *std::ranges::find_if(term, is_own);
  const std::vector<StackId> divisions = divisions_by(*first.backward, own);
  if (own > 1 && is_total(own) && divisions.empty())
    return UndividedSum{UndividedSum::Of::MicroBatches, &account.process(), first.op->stack, own};
  if (own > 1 && is_about(total * static_cast<double>(own), 1) && divisions.size() > 1)
    return UndividedSum{
        UndividedSum::Of::MicroBatchesTwice, &account.process(), divisions.back(), own, {}, divisions.front()};
  const size_t ranks = term.size() / own;
  const bool is_data_parallel =
      std::ranges::all_of(step.accounts, [&](const Account& each) { return each.ranks.size() == ranks; }) &&
      !account.example().has(trace::audit_flag::kShard | trace::audit_flag::kPartial);
  if (ranks < 2 || !is_total(ranks) || !is_data_parallel || !have_own_losses(ledger, account)) return std::nullopt;
  const StackId exchange = last_exchange(account);
  return UndividedSum{UndividedSum::Of::Ranks, &account.process(), exchange != 0 ? exchange : first.op->stack, ranks};
}

// An expert's gradient comes from all ranks' losses through the backward's own collectives.
bool gathers_in_backward(const Account& account) {
  const Process& process = account.process();
  const Backward& backward = process.backwards[account.shares[0].backward];
  return std::ranges::any_of(process.collectives_in(backward.begin, backward.end), [&](const Collective& call) {
    return call.purpose == 0 && call.payload == 0 && is_among_ranks(process, call);
  });
}

std::optional<UndividedSum> undivided_group(const ledger::JobLedger& ledger, const Account& shared,
                                            const Account& local) {
  if (!local.is_linear || local.ranks[0] != shared.ranks[0] || local.ranks.size() >= shared.ranks.size() ||
      local.shares[0].process != &local.process())
    return std::nullopt;
  const size_t times = shared.ranks.size() / local.ranks.size();
  if (!is_about(local.largest / shared.largest, static_cast<double>(times)) || !gathers_in_backward(local) ||
      !have_own_losses(ledger, shared))
    return std::nullopt;
  const auto is_count = [](const Change& each) {
    return each.is_on_path && each.stack != 0 && each.divides_by_count();
  };
  const auto division = std::ranges::find_if(local.example().changes, is_count);
  const bool is_divided = division != local.example().changes.end();
  return UndividedSum{is_divided ? UndividedSum::Of::GroupDividedByLess : UndividedSum::Of::Group, &local.process(),
                      is_divided ? division->stack : local.ranks[0]->step->stack, times, local.parameters};
}

}  // namespace

void find_undivided_sums(const ledger::JobLedger& ledger, const JointSteps& steps, RuleResult& result) {
  const auto examine = [&](const ledger::JointStep& step) -> Sightings<UndividedSum, UndividedSum::Of> {
    const Account* main = step.main_account();
    if (main == nullptr || main->shares.size() < 2) return std::nullopt;
    std::map<UndividedSum::Of, UndividedSum> found;
    for (const auto& [line, term] : ledger::reductions_of(ledger, *main)) {
      if (const auto fault = undivided_means(ledger, step, *main, term)) found.try_emplace(fault->of, *fault);
    }
    for (const Account& other : step.accounts) {
      if (const auto fault = undivided_group(ledger, *main, other)) found.try_emplace(fault->of, *fault);
    }
    return found;
  };
  for (const Habit<UndividedSum>& habit : find_habits(steps, examine)) {
    const UndividedSum& fault = habit.first();
    Finding finding = describe(fault);
    finding.cause.ranks = finding.ranks = steps[0]->rank_numbers();
    fault.parameters.empty()
        ? result.add(*fault.process, std::move(finding), {.same_line = true})
        : result.add_about_parameters(*fault.process, std::move(finding), {.same_parameters = true});
  }
}

}  // namespace gradblame
