#include "analyzer/rules/loop/habits.h"

namespace gradblame {
namespace {

template <class Steps>
auto split_by_optimizer(const Steps& steps) {
  std::map<size_t, std::vector<const typename Steps::value_type*>> by_order;
  for (const auto& each : steps) {
    const ledger::AuditedStep& first = first_rank_of(each);
    by_order[first.process->optimizers.at(first.step->optimizer).order].push_back(&each);
  }
  std::vector<std::vector<const typename Steps::value_type*>> lists;
  lists.reserve(by_order.size());
  for (auto& [order, list] : by_order) lists.push_back(std::move(list));
  return lists;
}

}  // namespace

std::optional<size_t> start_of_habit(const std::vector<size_t>& seen, size_t steps) {
  constexpr size_t kFewestTimes = 2, kFewestLateTimes = 3, kLatestEarlyStart = 1;
  for (size_t start = 0; start < seen.size(); ++start) {
    const size_t times = seen.size() - start;
    if (times >= (seen[start] <= kLatestEarlyStart ? kFewestTimes : kFewestLateTimes) &&
        2 * times > steps - seen[start])
      return start;
  }
  return std::nullopt;
}

std::vector<AuditedSteps> by_optimizer(const ledger::ProcessAudits& audits) { return split_by_optimizer(audits.steps); }
std::vector<JointSteps> by_optimizer(const ledger::JobLedger& ledger) { return split_by_optimizer(ledger.steps()); }

std::string why_no_ledger(const Job& job) {
  if (!job.observed(trace::Observation::Audits)) return "which an older version did not record";
  return job.reads_values() ? "" : "as no values were read";
}

}  // namespace gradblame
