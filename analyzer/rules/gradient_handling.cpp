// The loop applies other gradients than it means to: never cleared, left over from another loss, or clipped in vain.
#include "analyzer/advice/faults/gradient_handling.h"

#include <set>

#include "analyzer/graph/gradient_ops.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/clipping.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

constexpr size_t kStepsAtEachEnd = 32, kFewestTimes = 2, kFewestLateTimes = 4;
constexpr size_t kMostOptimizersChecked = 16;

// From one step of an optimizer to its next.
struct StepInterval {
  const Step *previous, *step;
  std::span<const Backward> backwards;

  bool has_ops() const { return std::ranges::all_of(backwards, &Backward::has_ops); }
};

std::vector<StepInterval> windows_of(const Process& process, uint32_t optimizer) {
  std::vector<StepInterval> windows;
  const Step* previous = nullptr;
  const auto first_after = [&](Ordinal ordinal) {
    return std::ranges::partition_point(process.backwards, [&](const Backward& each) { return each.begin < ordinal; });
  };
  for (const Step& step : process.steps) {
    if (step.optimizer != optimizer) continue;
    const bool follows = previous != nullptr && (!process.has_gaps || step.step <= previous->step + 1);
    if (follows) windows.push_back({previous, &step, {first_after(previous->ordinal), first_after(step.ordinal)}});
    previous = &step;
  }
  return windows;
}

std::vector<StepInterval> at_both_ends(std::vector<StepInterval> windows) {
  std::erase_if(windows, [](const StepInterval& each) { return !each.has_ops(); });
  if (windows.size() > 2 * kStepsAtEachEnd)
    windows.erase(windows.begin() + kStepsAtEachEnd, windows.end() - kStepsAtEachEnd);
  return windows;
}

std::set<ParameterId> set_of(const Process& process, ListId list) {
  return {process.list(list).begin(), process.list(list).end()};
}

// Those whose gradient the previous step applied, and was then only added to.
ParameterList carried_over(const Process& process, const StepInterval& window) {
  if (std::ranges::none_of(window.backwards, &Backward::continued)) return {};
  std::set<ParameterId> open = set_of(process, window.previous->with_gradient), carried;
  for (const Backward& backward : window.backwards) {
    const std::set<ParameterId> continued = set_of(process, backward.continued);
    for (const ParameterId id : process.list(backward.accumulates() ? backward.reached : 0)) {
      if (!continued.contains(id)) carried.erase(id);
      if (open.erase(id) > 0 && continued.contains(id) && !process.parameters[id].is_sharded) carried.insert(id);
    }
  }
  return {carried.begin(), carried.end()};
}

// Those of `parameters` whose gradient no op made zero either.
ParameterList uncleared_in(const Process& process, const StepInterval& window, ParameterList parameters) {
  if (parameters.empty()) return {};
  // An optimizer may clear them at the end of its own step.
  const auto index = static_cast<size_t>(window.backwards.data() - process.backwards.data());
  for (const GradientOp& op :
       gradient_ops(process, index > 0 ? process.backwards[index - 1].end : 1, window.previous->ordinal)) {
    if (ops::has(op.name, ops::Zeroes) || op.zeroes_other)
      std::erase_if(parameters, [&](ParameterId id) { return op.zeroes_other || op.written.contains(id); });
  }
  return never_reset(process, window.previous->ordinal, window.backwards.back().begin, std::move(parameters));
}

NeverCleared first_applied_twice(const Process& process, const StepInterval& window, ParameterList parameters,
                                 bool is_late) {
  return {std::move(parameters), window.previous, window.step,
          static_cast<size_t>(window.backwards.data() - process.backwards.data()), is_late};
}

// Once in a while, as after a step that was skipped, it is no habit of the loop.
std::optional<NeverCleared> never_cleared(const Process& process, const std::vector<StepInterval>& windows) {
  std::vector<const StepInterval*> suspects;
  for (const StepInterval& window : windows) {
    if (!carried_over(process, window).empty()) suspects.push_back(&window);
  }
  if (suspects.size() < kFewestTimes || 2 * suspects.size() <= windows.size()) return std::nullopt;
  ParameterList uncleared = carried_over(process, *suspects.back());
  for (const StepInterval* window : {suspects.front(), suspects.back()})
    uncleared = uncleared_in(process, *window, std::move(uncleared));
  if (uncleared.empty()) return std::nullopt;
  return first_applied_twice(process, *suspects.front(), std::move(uncleared), false);
}

// The last steps are not cleared, and the first ones were.
std::optional<NeverCleared> no_longer_cleared(const Process& process, const std::vector<StepInterval>& all) {
  const auto is_carried = [&](const StepInterval& each) { return !carried_over(process, each).empty(); };
  if (all.size() <= kFewestLateTimes || !std::ranges::all_of(std::span(all).last(kFewestLateTimes), is_carried))
    return std::nullopt;
  const auto last = std::find_if(all.rbegin(), all.rend(), std::mem_fn(&StepInterval::has_ops));
  if (last == all.rend()) return std::nullopt;
  const ParameterList uncleared = uncleared_in(process, *last, carried_over(process, *last));
  if (uncleared.empty()) return std::nullopt;
  // A step without ops may have been cleared in place, unless the first ones were set to None.
  const bool is_cleared_in_place = is_carried(all.front());
  const auto is_cleared = [&](const StepInterval& each) {
    if (!has_parameter(carried_over(process, each), uncleared[0])) return true;
    return each.has_ops() ? uncleared_in(process, each, {uncleared[0]}).empty() : is_cleared_in_place;
  };
  std::vector<StepInterval> known(all.begin(), last.base());
  if (is_cleared_in_place) std::erase_if(known, [](const StepInterval& each) { return !each.has_ops(); });
  if (known.size() <= kFewestLateTimes || !is_cleared(known.front()) ||
      std::ranges::any_of(
          std::span(known).last(is_cleared_in_place && known.size() < all.size() ? kFewestTimes : kFewestLateTimes),
          is_cleared))
    return std::nullopt;
  return first_applied_twice(process, *std::ranges::partition_point(known, is_cleared), uncleared, true);
}

// A critic lies between another network and that one's loss, so its gradients arrive first in that backward. A trunk
// that several heads share gets its gradients last, and is meant to collect them all.
ParameterList leaked_in(const Process& process, const StepInterval& window, const Backward*& foreign) {
  const std::set<ParameterId> own = set_of(process, window.step->with_gradient);
  const Backward& last = window.backwards.back();
  for (const Step* other = window.previous + 1; other != window.step && other->ordinal < last.begin; ++other) {
    const auto source = std::find_if(window.backwards.rbegin(), window.backwards.rend(),
                                     [&](const Backward& each) { return each.begin < other->ordinal; });
    if (source == window.backwards.rend() || !source->accumulates()) continue;
    const std::set<ParameterId> theirs = set_of(process, other->with_gradient);
    const auto is_theirs = [&](ParameterId id) { return theirs.contains(id) && !own.contains(id); };
    const ParameterList& arrivals = process.list(source->reached);
    const auto first_of_theirs = std::ranges::find_if(arrivals, is_theirs);
    const auto is_known = [&](ParameterId id) { return own.contains(id) || theirs.contains(id); };
    if (first_of_theirs == arrivals.end() || source->stack == last.stack ||
        !std::ranges::all_of(process.list(last.reached), is_known) ||
        std::any_of(first_of_theirs, arrivals.end(), [&](ParameterId id) { return own.contains(id); }))
      continue;
    ParameterList leaked(arrivals.begin(), first_of_theirs);
    std::erase_if(leaked, [&](ParameterId id) {
      return !own.contains(id) || theirs.contains(id) || !has_parameter(process.list(last.continued), id);
    });
    for (auto later = source.base(); later != window.backwards.end(); ++later) {
      const std::set<ParameterId> reached = set_of(process, later->accumulates() ? later->reached : 0),
                                  continued = set_of(process, later->continued);
      std::erase_if(leaked, [&](ParameterId id) { return reached.contains(id) && !continued.contains(id); });
    }
    foreign = &*source;
    if (!leaked.empty()) return leaked;
  }
  return {};
}

void check_leaks(const Process& process, const std::vector<StepInterval>& windows, RuleResult& result) {
  constexpr size_t kMostScanned = 4;
  size_t times = 0, scanned = 0;
  for (const StepInterval& window : windows) {
    const Backward* foreign = nullptr;
    ParameterList leaked = window.backwards.size() > 1 ? leaked_in(process, window, foreign) : ParameterList();
    if (leaked.empty()) continue;
    if (++scanned > kMostScanned) return;
    leaked = never_reset(process, foreign->end, window.backwards.back().begin, std::move(leaked));
    std::erase_if(leaked, [&](ParameterId id) { return process.parameters[id].is_sharded; });
    if (leaked.empty() || ++times < kFewestTimes) continue;
    std::ranges::sort(leaked);
    const LeakedGradient fault{std::move(leaked), foreign, &window.backwards.back(), window.step};
    return result.add_about_parameters(process, describe(process, fault), {.same_parameters = true});
  }
}

RuleResult check_loop(const Job&, const Process& process) {
  RuleResult result;
  for (size_t checked = 0; const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.steps <= kFewestTimes) continue;
    if (!result.is_within(++checked, kMostOptimizersChecked, "clearing, for optimizers")) break;
    const std::vector<StepInterval> all = windows_of(process, number), windows = at_both_ends(all);
    std::optional<NeverCleared> uncleared = no_longer_cleared(process, all);
    if (!uncleared) uncleared = never_cleared(process, windows);
    uncleared ? result.add_about_parameters(process, describe(process, *uncleared))
              : check_leaks(process, windows, result);
  }
  if (process.code.has_any_frame(FrameRole::Clipping))
    result.is_within(process.step_count, kStepsOfClippingExamined, "clipping, in steps");
  for (Finding& finding : find_idle_clipping(process)) result.add(process, std::move(finding));
  return result;
}

}  // namespace

template <>
RuleResult check<FindingKind::GradientHandling>(const Job& job) {
  if (job.hides_training()) return {};
  if (job.processes[0]->step_count == 0) return {};
  if (!job.observed(trace::Observation::GradientHistory))
    return {.skipped = {"clearing, clipping and kept graphs, which an older version did not record"}};
  RuleResult result;
  if (job.processes[0]->step_count <= kFewestTimes) result.skip("clearing, after so few steps");
  result.cover(job.processes[0]->step_count <= kFewestTimes ? "clipping" : "clearing and clipping");
  result.add_all(on_each_kind_of_rank(job, "clearing and clipping", check_loop));
  return result;
}

}  // namespace gradblame
