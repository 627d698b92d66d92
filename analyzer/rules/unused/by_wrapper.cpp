// DDP and FSDP wait for their parameters in each backward.
#include <algorithm>

#include "analyzer/lore/errors.h"
#include "analyzer/rules/unused/parts.h"

namespace gradblame {
namespace {

using Waiter = UnusedParameter::Waiter;

const Failure* failure_after(const Process& process, Ordinal ordinal) {
  const auto found = std::find_if(process.failures.begin(), process.failures.end(),
                                  [&](const Failure& each) { return each.ordinal > ordinal; });
  return found == process.failures.end() ? nullptr : &*found;
}

std::vector<Finding> explain_unfinished(const Job& job, const Process& process, const Reduction& reduction,
                                        const ParameterList& missing) {
  const size_t backward = reduction.last_backward;
  const Failure* failure = failure_after(process, process.backwards[backward].end);
  std::vector<Finding> found;
  for (const LostGradient& lost : explain_lost_gradients(job, process, backward, missing))
    found.push_back(
        describe(job, process, UnusedParameter{Waiter::Reducer, backward, lost, std::addressof(reduction), failure}));
  return found;
}

// Two backwards may share one arming, so a reduction is only known to be incomplete once the program has moved on.
bool moved_on(const Process& process, const Reduction& reduction) {
  const Backward& backward = process.backwards[reduction.last_backward];
  if (!backward.completed()) return false;
  const auto& backwards = process.backwards;
  const bool is_last = reduction.armed == process.reductions.back().armed;
  if (reduction.last_backward + 1 < backwards.size() && !backwards[reduction.last_backward + 1].completed() && is_last)
    return false;
  return !is_last || process.exited || failure_after(process, backward.end) != nullptr ||
         (!process.steps.empty() && process.steps.back().ordinal > backward.end);
}

// With static_graph=True the reducer expects in every step what it saw in the first.
void check_static_graph(const Job& job, const Process& process, RuleResult& result) {
  const Reduction* first = nullptr;
  for (const Reduction& reduction : process.reductions.representatives()) {
    if ((reduction.flags & flag::kStaticGraph) == 0 || reduction.last_backward == kNone) continue;
    if (first == nullptr || first->reducer != reduction.reducer) first = std::addressof(reduction);
    if (reduction.finished && !process.backwards[reduction.last_backward].failed()) continue;
    const Backward& now = process.backwards[reduction.last_backward];
    const ParameterList& usual = process.list(process.backwards[first->last_backward].reached);
    const ParameterList added = without(process.list(now.reached), usual);
    if (added.empty() || !tells_of(now.error, TorchError::GraphChanged)) continue;
    // Backward stopped at the first newcomer; the others are those that it had yet to reach.
    ParameterList absent;
    const auto reads = first_reads(ValueGraph::leading_to(process, reduction.last_backward), reduction.last_backward);
    for (const ParameterId id : without(process.reducers.at(reduction.reducer).parameters, usual)) {
      if (reads[id] != 0) absent.push_back(id);
    }
    for (const LostGradient& lost : explain_lost_gradients(job, process, first->last_backward, absent)) {
      const UnusedParameter fault{
          Waiter::StaticGraph, first->last_backward, lost, first, nullptr, process.backwards.pin(now.index)};
      result.add_about_parameters(process, describe(job, process, fault));
    }
    return;
  }
}

// FSDP1 fails at the end of a backward that entered a unit and left it None for a gradient.
void check_flat_parameters(const Job& job, const Process& process, RuleResult& result) {
  if (process.units.empty() || process.backwards.empty()) return;
  const size_t index = process.backwards.size() - 1;
  const Backward& backward = process.backwards[index];
  if (!backward.failed() || backward.failed_op != 0 || is_about_a_peer(backward.error)) return;
  ParameterList given_none = without(process.list(backward.undefined), process.list(backward.reached));
  std::sort(given_none.begin(), given_none.end());
  given_none.erase(std::unique(given_none.begin(), given_none.end()), given_none.end());
  if (given_none.empty()) return;
  for (const LostGradient& lost : explain_lost_gradients(job, process, index, given_none)) {
    if (lost.cut.cause.kind != CauseKind::CustomFunction) continue;
    const UnusedParameter fault{Waiter::FlatParameter, index, lost};
    result.add_about_parameters(process, describe(job, process, fault), {.stop_by_step = 0});
  }
}

}  // namespace

RuleResult find_unused_by_wrapper(const Job& job) {
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    check_static_graph(job, *process, result);
    check_flat_parameters(job, *process, result);
    for (const Reduction& reduction : process->reductions.representatives()) {
      if (reduction.finished || reduction.marked == 0 || reduction.last_backward == kNone ||
          !moved_on(*process, reduction))
        continue;
      const ParameterList missing =
          without(process->reducers.at(reduction.reducer).parameters, process->list(reduction.marked));
      if (missing.empty()) continue;
      const std::string likeness = likeness_of(*process, process->backwards[reduction.last_backward], missing);
      for (Finding& finding : explanations.get(*process, likeness,
                                               [&] { return explain_unfinished(job, *process, reduction, missing); })) {
        result.add_about_parameters(*process, std::move(finding));
      }
      break;
    }
  }
  return result;
}

}  // namespace gradblame
