// DDP searches for unused parameters in every step, and never finds any.
#include "analyzer/advice/faults/needless_find_unused.h"

#include <set>

#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

bool always_reaches_all(const Process& process, uint32_t reducer) {
  std::set<ListId> lists;
  for (const Reduction& reduction : process.reductions.representatives()) {
    if (reduction.reducer != reducer || reduction.last_backward == kNone) continue;
    if ((reduction.flags & flag::kFindUnused) == 0 || !reduction.finished) return false;
    lists.insert(process.backwards[reduction.last_backward].reached);
  }
  const ParameterList& expected = process.reducers.at(reducer).parameters;
  return !lists.empty() && std::all_of(lists.begin(), lists.end(), [&](ListId list) {
    const std::set<ParameterId> reached(process.list(list).begin(), process.list(list).end());
    return std::all_of(expected.begin(), expected.end(), [&](ParameterId id) { return reached.contains(id); });
  });
}

}  // namespace

template <>
RuleResult check<FindingKind::NeedlessFindUnused>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  const Process& first = *job.processes[0];
  for (const auto& [number, reducer] : first.reducers) {
    const auto needless = [id = number](const auto& process) {
      return process->reducers.contains(id) && always_reaches_all(*process, id);
    };
    if (!std::all_of(job.processes.begin(), job.processes.end(), needless)) continue;
    const Finding finding = describe(first, NeedlessFindUnusedFault{reducer});
    for (const auto& process : job.processes) result.add(*process, finding, {.stop_by_step = kAnyStep});
  }
  return result;
}

}  // namespace gradblame
