#include "analyzer/views/step_ledger.h"

#include <fmt/core.h>

#include <cmath>

#include "analyzer/advice/findings.h"
#include "analyzer/ledger/reductions.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/habits.h"

namespace gradblame {
namespace {

using ledger::Account;
using ledger::Change;

constexpr size_t kMostLedgers = 4, kMostLedgerColumns = 12, kMostLedgerRows = 16, kMostLinks = 12;

// "1/8", "2" or "0.437"
std::string ratio_text(double ratio, double rounding = 0) {
  constexpr double kExact = 1e-4;
  const double tolerance = std::max(kExact, rounding), size = std::abs(ratio);
  if (size > 0 && ledger::is_whole_number(size, tolerance)) return fmt::format("{:.0f}", ratio);
  if (size > 0 && ledger::is_whole_number(1 / size, tolerance))
    return fmt::format("{}1/{:.0f}", ratio < 0 ? "-" : "", 1 / size);
  return fmt::format("{:.3g}", ratio);
}

// The products and quotients between the loss as it was computed and the call of backward, outermost first.
std::span<const ledger::LossOp> scalings_of(const ledger::AuditedBackward& backward) {
  const auto is_other = [](const ledger::LossOp& op) {
    return op.is_reduction || !ops::has(op.op, ops::Scales) || op.outer == 0;
  };
  return {backward.loss_ops.begin(), std::ranges::find_if(backward.loss_ops, is_other)};
}

std::optional<StepLedger::Link> link_of(const Process& process, const ledger::SteppedGradient& gradient,
                                        const Change& change) {
  const auto link = [&](std::string factor, const char* label) {
    return StepLedger::Link{std::move(factor), change.stack != 0 ? label : "changed by a write that was not seen",
                            process.site(change.stack)};
  };
  const std::string factor =
      "x " + ratio_text(change.factor, change.after.is_narrow ? change.after.tolerance() / 4 : 0);
  if (!change.is_on_path) {
    const bool drops = change.kind == Change::Kind::Cleared && !change.is_spent && !change.lost.empty() &&
                       !ledger::has_entered(process, gradient, change.lost[0]);
    return drops ? std::optional(link("x 0", "cleared")) : std::nullopt;
  }
  switch (change.kind) {
    case Change::Kind::Scaled:
      return link(factor, "scaled");
    case Change::Kind::Copied:
      return link(factor, "copied");
    case Change::Kind::Added:
      return link(change.has_factor() ? factor : "", "added to a sum");
    case Change::Kind::Assigned:
      return link("", "put into .grad");
    case Change::Kind::Exchanged:
      return link("", ops::has(change.op, ops::AllReduces) ? "reduced over the ranks" : "exchanged with other ranks");
    case Change::Kind::InBackward:
      return link("", "reduced or rewritten inside backward");
    case Change::Kind::NotLinear:
      return link("", "changed in a way that is no multiple of them");
    case Change::Kind::Cleared:
      break;
  }
  return std::nullopt;
}

class LedgerWriter {
 public:
  LedgerWriter(const Job& job, const Account& account)
      : job_(job),
        ledger_(ledger::ledger_of(job)),
        account_(account),
        process_(account.process()),
        clip_(ledger::clipping_factor(account)) {}

  StepLedger write() const {
    const Step& step = *account_.ranks[0]->step;
    StepLedger shown{fmt::format("Step {} of {}, for {}", step.step, process_.optimizers.at(step.optimizer).type,
                                 subject_of(job_, process_.names(account_.parameters))),
                     "What the optimizer read is no plain sum of the step's backward passes."};
    add_chain(shown);
    if (!account_.is_linear || account_.shares.empty()) return shown;
    std::map<int, std::vector<StepLedger::Cell>> by_rank;
    std::map<std::string, size_t> times;
    for (const ledger::Share& share : account_.shares) ++times[weight_of(share)];
    const std::string usual = std::ranges::max_element(times, {}, [](const auto& each) {
                                return std::pair(each.first != "0", each.second);
                              })->first;
    for (const ledger::Share& share : account_.shares)
      by_rank[share.process->rank].push_back({weight_of(share), weight_of(share) == usual});
    shown.summary = summary(times, usual, by_rank.size());
    add_grid(by_rank, shown);
    return shown;
  }

 private:
  // Of its loss in the step, before any clipping.
  std::string weight_of(const ledger::Share& share) const {
    if (account_.is_absent(share) && !ledger::has_backward(account_.example().contents, share.backward)) return "0";
    double weight = share.coefficient / clip_;
    const auto unscales = [](const Change& each) { return ops::has(each.op, ops::Unscales); };
    // A fused optimizer divides by the scaler's factor itself.
    const bool is_fused = process_.scaler_updates > 0 && std::ranges::none_of(account_.example().changes, unscales);
    const std::span<const ledger::LossOp> scalings = scalings_of(ledger_.of(*share.process).backward(share.backward));
    for (const ledger::LossOp& op : scalings.subspan(is_fused && !scalings.empty() ? 1 : 0))
      weight *= op.inner / op.outer;
    return ratio_text(weight, account_.residual);
  }

  std::string summary(const std::map<std::string, size_t>& times, const std::string& usual, size_t ranks) const {
    const size_t count = account_.shares.size(), absent = times.contains("0") ? times.at("0") : 0;
    const std::string where = ranks > 1 ? fmt::format(" on {} ranks", ranks) : "";
    std::string text = count == 1 ? "Its backward entered the step once"
                       : absent == 0
                           ? fmt::format("Each of {} backward passes{} entered the step{}", count, where,
                                         times.size() == 1 ? " once" : "")
                           : fmt::format("{} of {} backward passes{} entered the step", count - absent, count, where);
    const size_t weights = times.size() - (absent > 0 ? 1 : 0);
    text += weights == 0 ? "." : weights == 1 ? ", with weight " + usual + "." : ", with unequal weights.";
    if (account_.carry != 0)
      text += fmt::format(" So did {} times what was left of the step before.",
                          ratio_text(account_.carry / clip_, account_.residual));
    if (std::abs(clip_ - 1) > ledger::kWideTolerance)
      text += fmt::format(" The sum was then scaled by {}.", ratio_text(clip_));
    if (!account_.has_one_scale) text += " Some parameters were scaled apart from the rest.";
    return text;
  }

  // Equal ranks share a row. So do equal backwards a column, where there are many.
  void add_grid(std::map<int, std::vector<StepLedger::Cell>>& by_rank, StepLedger& shown) const {
    size_t width = 0;
    for (const auto& [rank, cells] : by_rank) width = std::max(width, cells.size());
    std::vector<std::pair<std::vector<int>, std::vector<StepLedger::Cell>>> rows;
    for (auto& [rank, cells] : by_rank) {
      cells.resize(width);
      const auto same = std::ranges::find_if(rows, [&, &own = cells](const auto& row) { return row.second == own; });
      if (by_rank.size() > kMostLedgerRows / 2 && same != rows.end()) {
        same->first.push_back(rank);
      } else if (rows.size() < kMostLedgerRows) {
        rows.push_back({{rank}, cells});
      }
    }
    for (const auto& [ranks, cells] : rows)
      shown.rows.push_back({job_.world_size() > 1 ? rank_phrase(ranks) : "weight", {}});
    for (size_t first = 0, end = 0; first < width && shown.columns.size() < kMostLedgerColumns; first = end) {
      const auto repeats = [&](const auto& row) { return row.second[end] == row.second[first]; };
      for (++end; end < width && width > kMostLedgerColumns && std::ranges::all_of(rows, repeats);) ++end;
      shown.columns.push_back(end == first + 1 ? std::to_string(end) : fmt::format("{}-{}", first + 1, end));
      for (size_t row = 0; row < rows.size(); ++row) shown.rows[row].cells.push_back(rows[row].second[first]);
    }
  }

  // Each line stands once, with its last factor.
  void add_chain(StepLedger& shown) const {
    const ledger::SteppedGradient& gradient = account_.example();
    std::vector<std::pair<Ordinal, StepLedger::Link>> links;
    for (const ledger::Arrival& each : gradient.arrivals) {
      const Backward& backward = process_.backwards[each.backward];
      const std::span<const ledger::LossOp> scalings = scalings_of(ledger_.of(process_).backward(each.backward));
      for (auto op = scalings.rbegin(); op != scalings.rend(); ++op)
        links.push_back({backward.begin,
                         {"x " + ratio_text(op->inner / op->outer), "the loss is scaled", process_.site(op->stack)}});
      links.push_back({backward.begin, {"", "the gradients arrive", process_.site(backward.stack)}});
    }
    for (const Change& change : gradient.changes) {
      if (std::optional<StepLedger::Link> link = link_of(process_, gradient, change))
        links.emplace_back(change.at, std::move(*link));
    }
    std::ranges::stable_sort(links, {}, [](const auto& each) { return each.first; });
    for (auto& [at, link] : links) {
      const auto is_same = [&own = link](const StepLedger::Link& each) {
        return each.label == own.label && each.site.is_on_line_of(own.site);
      };
      if (const auto known = std::ranges::find_if(shown.chain, is_same); known != shown.chain.end()) {
        known->factor = link.factor;
      } else if (shown.chain.size() < kMostLinks) {
        shown.chain.push_back(std::move(link));
      }
    }
    shown.chain.push_back({"", "the optimizer reads them", process_.site(account_.ranks[0]->step->stack)});
  }

  const Job& job_;
  const ledger::JobLedger& ledger_;
  const Account& account_;
  const Process& process_;
  double clip_;
};

}  // namespace

std::vector<StepLedger> step_ledgers(const Job& job, const std::function<bool(const std::string&)>& wanted) {
  std::vector<StepLedger> shown;
  for (const JointSteps& steps : by_optimizer(ledger::ledger_of(job))) {
    // The last of the fullest: a run's first step may be special, and an epoch's last is short.
    const Account* chosen = nullptr;
    std::tuple<bool, size_t, size_t> best{false, 1, 0};
    for (const ledger::JointStep* step : steps) {
      for (const Account& account : step->accounts) {
        const auto count =
            static_cast<size_t>(std::ranges::count_if(account.process().names(account.parameters), wanted));
        const std::tuple score(step->has_all_ranks, count, account.shares.size());
        if (count == 0 || score < best ||
            (score == best && chosen != nullptr && chosen->ranks[0]->step->step == account.ranks[0]->step->step))
          continue;
        chosen = &account;
        best = score;
      }
    }
    if (chosen != nullptr && shown.size() < kMostLedgers) shown.push_back(LedgerWriter(job, *chosen).write());
  }
  return shown;
}

}  // namespace gradblame
