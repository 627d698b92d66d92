#include "analyzer/ledger/reductions.h"

#include <cmath>

namespace gradblame::ledger {

std::map<std::string, std::vector<LossShare>> reductions_of(const JobLedger& ledger, const Account& account) {
  std::map<std::string, std::vector<LossShare>> by_line;
  std::map<std::pair<const Process*, StackId>, std::string> lines;
  for (const Share& share : account.shares) {
    if (account.is_absent(share)) continue;
    const AuditedBackward& backward = ledger.of(*share.process).backward(share.backward);
    std::map<std::string_view, size_t> repeats;  // As in a loop over layers, whose sizes are meant to differ.
    for (const LossOp& op : backward.loss_ops) {
      if (!op.is_reduction) continue;
      const auto [line, is_new] = lines.try_emplace({share.process, op.stack});
      if (is_new) line->second = share.process->code.line_key(op.stack);
      const std::string key = line->second + " " + std::to_string(repeats[line->second]++);
      if (op.inner > 0 && std::isfinite(op.inner)) by_line[key].push_back({&share, &backward, &op});
    }
  }
  return by_line;
}

double clipping_factor(const Account& account) {
  const SteppedGradient& gradient = account.example();
  double product = 1;
  for (const Change& each : gradient.changes) {
    const bool is_of_whole =
        !gradient.arrivals.empty() && (each.at > account.process().backwards[gradient.arrivals.back().backward].begin &&
                                       (each.scaled.size() >= gradient.arrivals.size() || each.is_in_place));
    if (each.is_on_path && each.is_scaling() && is_of_whole && each.factor < 1 && !each.divides_by_count())
      product *= each.factor;
  }
  return product;
}

}  // namespace gradblame::ledger
