// A tensor outlives its step with its graph, so that memory grows in every step, or a copy or a pickle fails.
#include "analyzer/advice/faults/graph_kept.h"

#include "analyzer/causes/keepers.h"
#include "analyzer/graph/origins.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/kept/piles.h"

namespace gradblame {
namespace {

constexpr double kLeastEdgesPerStep = 0.9, kLeastShareOfMean = 0.7;
constexpr uint64_t kFewestStepsOfGrowth = 12;
constexpr size_t kLastSamples = 4;

double growth(const OldGraphs& from, const OldGraphs& to) {
  return (static_cast<double>(to.edges) - static_cast<double>(from.edges)) / static_cast<double>(to.step - from.step);
}

// Graphs may rightly be kept while gradients accumulate, so of each step only the first sample counts.
std::vector<OldGraphs> samples_by_step(const Process& process) {
  std::vector<OldGraphs> samples;
  for (const OldGraphs& sample : process.old_graphs) {
    if (samples.empty() || sample.step > samples.back().step) samples.push_back(sample);
  }
  return samples;
}

// Graphs that are kept in a bounded queue level off.
bool still_grows(std::span<const OldGraphs> rise) {
  if (rise.size() < kLastSamples) return false;
  const double least = kLeastShareOfMean * growth(rise.front(), rise.back());
  const auto last = rise.last(kLastSamples);
  return std::ranges::adjacent_find(last, [&](const auto& from, const auto& to) { return growth(from, to) < least; }) ==
         last.end();
}

// It began between two samples, and has gone on at the pace of the next ones.
uint64_t start_of(const OldGraphs& before, std::span<const OldGraphs> rise) {
  const auto gained = static_cast<double>(rise[1].edges - std::min(before.edges, rise[0].edges));
  return rise[1].step -
         std::min(static_cast<uint64_t>(gained / growth(rise[1], rise.back())), rise[1].step - before.step);
}

// A rise that lasts to the end, or else a long one that is dropped and begins again.
std::optional<GrowingGraphs> find_growth(const Process& process) {
  const std::vector<OldGraphs> samples = samples_by_step(process);
  std::optional<GrowingGraphs> dropped;
  for (size_t first = 0, last = 0; first < samples.size(); first = ++last) {
    while (last + 1 < samples.size() && growth(samples[last], samples[last + 1]) >= kLeastEdgesPerStep) ++last;
    const auto rise = std::span(samples).subspan(first, last - first + 1);
    if (dropped && rise.size() > 1) return dropped;
    GrowingGraphs fault{rise.front().step, rise.back().step, last + 1 < samples.size(), false};
    if (!fault.are_dropped) {
      if (!still_grows(rise) || process.step_count < kFewestStepsOfGrowth) break;
      fault.begins_late = first > 0 && rise.front().step > kFewestStepsOfGrowth;
      if (fault.begins_late) fault.first_step = start_of(samples[first - 1], rise);
      return fault;
    }
    const bool falls = 2 * samples[last + 1].edges < rise.back().edges;
    if (falls && fault.last_step - fault.first_step >= kFewestStepsOfGrowth) dropped = fault;
  }
  return std::nullopt;
}

StackId last_backward_in(const ValueGraph& graph) {
  const auto found = std::find_if(graph.nodes().rbegin(), graph.nodes().rend(), [](const ValueNode& node) {
    return node.kind == Kind::BackwardBegin && (node.flags & (flag::kReturnsGrads | flag::kInBackward)) == 0;
  });
  return found != graph.nodes().rend() ? found->stack : graph.process().backwards.back().stack;
}

void find_keeper(const Process& process, GrowingGraphs& fault) {
  constexpr ptrdiff_t kStepsCompared = 3;
  const Folded<Step>& steps = process.steps;
  auto end = fault.are_dropped ? std::ranges::lower_bound(steps, fault.last_step, {}, &Step::step) : steps.end();
  const auto has_ops = [&](const Step& each) { return process.has_ops_in(each.step); };
  while (end - steps.begin() > kStepsCompared && !std::all_of(end - kStepsCompared - 1, end, has_ops)) --end;
  if (end - steps.begin() <= kStepsCompared || end[-1].step < fault.first_step) return;
  const ValueGraph graph(process, end[-kStepsCompared - 1].ordinal, end[-1].ordinal);
  fault.chain = find_chain(graph, end[-2].ordinal);
  if (!fault.chain) fault.stores = find_stores(graph, last_backward_in(graph), end[-1].stack);
}

CopiedGraph explain_failed_copy(const Process& process, const Failure& failure) {
  const Event event = process.event_at(failure.ordinal);
  const Making making = event.inputs.empty() ? Making{} : making_of(process, event.inputs[0].id, failure.ordinal);
  if (making.ordinal == 0) return {failure.stack};
  return {failure.stack, find_store(process, making.op.stack),
          process.code.is_inside(making.op.stack, FrameRole::ModuleUtility)};
}

}  // namespace

template <>
RuleResult check<FindingKind::GraphKept>(const Job& job) {
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    const Failure* failure = process->fatal_failure();
    if (failure != nullptr && tells_of(failure->message, TorchError::CopiedGraph)) {
      result.add(*process, describe(*process, explain_failed_copy(*process, *failure)));
    } else if (std::optional<GrowingGraphs> fault = find_growth(*process)) {
      const auto explain = [&] {
        find_keeper(*process, *fault);
        return std::vector{describe(*fault)};
      };
      result.add(*process, explanations.get(*process, std::to_string(process->work), explain)[0]);
    }
  }
  const auto has_pile = [](const auto& each) { return std::ranges::any_of(each->piles, &GraphPile::is_growing); };
  if (result.faults.empty() && std::ranges::any_of(job.processes, has_pile))
    result.add_all(on_each_kind_of_rank(job, "graphs that pile up", find_unused_pile));
  if (!job.observed(trace::Observation::GradientHistory) && job.processes[0]->step_count > 0)
    result.skip("kept graphs, which an older version did not record");
  if (job.processes[0]->old_graphs.size() >= kLastSamples && job.processes[0]->step_count >= kFewestStepsOfGrowth)
    result.cover("kept graphs");
  return result;
}

}  // namespace gradblame
