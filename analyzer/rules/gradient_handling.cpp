// The loop applies other gradients than it means to: never cleared, left over from another loss, or clipped in vain.
#include <fmt/core.h>

#include <set>

#include "analyzer/graph/gradient_ops.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/clipping.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kStepsAtEachEnd = 32, kFewestTimes = 2, kMostOptimizersChecked = 16;

// From one step of an optimizer to its next.
struct StepInterval {
  const Step *previous, *step;
  std::span<const Backward> backwards;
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
    if (follows && !std::ranges::all_of(windows.back().backwards, &Backward::has_ops)) windows.pop_back();
    previous = &step;
  }
  if (windows.size() > 2 * kStepsAtEachEnd)
    windows.erase(windows.begin() + kStepsAtEachEnd, windows.end() - kStepsAtEachEnd);
  return windows;
}

std::set<ParameterId> set_of(const Process& process, ListId list) {
  return {process.list(list).begin(), process.list(list).end()};
}

// Those whose gradient the previous step applied, and was then only added to.
ParameterList carried_over(const Process& process, const StepInterval& window) {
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

void check_clearing(const Process& process, const std::vector<StepInterval>& windows, RuleResult& result) {
  std::vector<std::pair<const StepInterval*, ParameterList>> suspects;
  for (const StepInterval& window : windows) {
    if (window.backwards.empty() ||
        std::ranges::all_of(window.backwards, [](const Backward& each) { return each.continued == 0; }))
      continue;
    if (ParameterList carried = carried_over(process, window); !carried.empty())
      suspects.emplace_back(&window, std::move(carried));
  }
  // Once in a while, as after a step that was skipped, it is no habit of the loop.
  if (suspects.size() < kFewestTimes || 2 * suspects.size() <= windows.size()) return;
  ParameterList uncleared = suspects.back().second;
  for (const StepInterval* window : {suspects.front().first, suspects.back().first}) {
    // An optimizer may clear them at the end of its own step.
    const size_t index = static_cast<size_t>(window->backwards.data() - process.backwards.data());
    const Ordinal from = index > 0 ? process.backwards[index - 1].end : 1;
    const auto ops = gradient_ops(process, from, window->previous->ordinal);
    for (const GradientOp& op : ops) {
      if (ops::zeroes(op.name) || op.zeroes_other)
        std::erase_if(uncleared, [&](ParameterId id) { return op.zeroes_other || op.written.contains(id); });
    }
    uncleared = never_reset(process, window->previous->ordinal, window->backwards.back().begin, std::move(uncleared));
  }
  if (uncleared.empty()) return;
  const StepInterval& first = *suspects.front().first;
  const Site backward = process.site(first.backwards[0].stack);
  const bool others_are_cleared = uncleared.size() < process.list(first.step->with_gradient).size();
  result.add_about_parameters(
      process,
      {.kind = FindingKind::GradientHandling,
       .severity = Severity::Warning,
       .message = "kept the gradients of earlier steps, which were then applied again",
       .context = "Nothing is raised, but each step applies the sum of all gradients since they were last cleared.",
       .parameters = process.names(uncleared),
       .step = first.step->step,
       .cause = {CauseKind::NeverCleared, "Nothing clears them after this step", process.site(first.previous->stack)},
       .story = {{Role::Backward, "so this adds to them", backward}},
       .fixes = {others_are_cleared
                     ? "the loop's zero_grad() misses these: call that of the optimizer which steps them"
                     : fmt::format("call the optimizer's zero_grad() after each step, or before the backward at {}",
                                   backward.brief())},
       .focus = {.backward = static_cast<size_t>(first.backwards.data() - process.backwards.data())}});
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
    const Site own = process.site(window.backwards.back().stack);
    return result.add_about_parameters(
        process,
        {.kind = FindingKind::GradientHandling,
         .severity = Severity::Warning,
         .message = "also learned from a loss that is meant for another optimizer",
         .context = "Nothing is raised.",
         .parameters = process.names(leaked),
         .cause = {CauseKind::LeakedGradient, "This backward passes through them, and leaves gradients behind",
                   process.site(foreign->stack)},
         .story = {{Role::Optimizer, "Nothing clears those before this step", process.site(window.step->stack)}},
         .fixes = {fmt::format("call their optimizer's zero_grad() just before their own backward, at {}", own.brief()),
                   process.code.has_file(foreign->stack, "lightning")
                       ? "or put toggle_optimizer and untoggle_optimizer around the other network's turn"
                       : "or freeze them during the other network's turn"},
         .focus = {.backward = static_cast<size_t>(foreign - process.backwards.data())}},
        {.same_parameters = true});
  }
}

}  // namespace

template <>
RuleResult check<FindingKind::GradientHandling>(const Job& job) {
  if (job.hides_training()) return {};
  if (job.processes[0]->step_count == 0) return {};
  if (!job.observed(trace::Observation::GradientHistory))
    return {.skipped = {"clearing, clipping and kept graphs, which an older version did not record"}};
  RuleResult result{.covered = {"clearing and clipping"}};
  constexpr size_t kMostRanks = 4;
  for (const auto& process : std::span(job.processes).first(std::min(job.processes.size(), kMostRanks))) {
    size_t checked = 0;
    for (const auto& [number, optimizer] : process->optimizers) {
      if (optimizer.steps <= kFewestTimes || ++checked > kMostOptimizersChecked) continue;
      const std::vector<StepInterval> windows = windows_of(*process, number);
      check_clearing(*process, windows, result);
      check_leaks(*process, windows, result);
    }
    for (Finding& finding : find_idle_clipping(*process)) result.add(*process, std::move(finding));
  }
  return result;
}

}  // namespace gradblame
