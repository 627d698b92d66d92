// A tensor outlives its step with its graph, so that memory grows in every step, or a copy or a pickle fails.
#include <fmt/core.h>

#include "analyzer/causes/keepers.h"
#include "analyzer/graph/origins.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

// Graphs that are kept for a while, as for one episode or in a bounded queue, level off.
bool grows_steadily(const Process& process) {
  constexpr size_t kSamples = 4;
  constexpr uint64_t kFewestSteps = 12;
  constexpr double kLeastPerStep = 0.9, kLeastShareOfMean = 0.7;
  if (process.old_graphs.size() < kSamples || process.step_count < kFewestSteps) return false;
  const auto samples = std::span(process.old_graphs).last(kSamples);
  const auto rate = [](const OldGraphs& from, const OldGraphs& to) {
    return to.step > from.step ? (static_cast<double>(to.edges) - static_cast<double>(from.edges)) /
                                     static_cast<double>(to.step - from.step)
                               : 0;
  };
  const double mean = rate(process.old_graphs.front(), samples.back());
  for (size_t index = 1; index < kSamples; ++index) {
    if (rate(samples[index - 1], samples[index]) < std::max(kLeastPerStep, kLeastShareOfMean * mean)) return false;
  }
  return true;
}

Finding explain_growth(const Process& process) {
  constexpr size_t kStepsCompared = 3;
  Finding finding{.kind = FindingKind::GraphKept,
                  .severity = Severity::Warning,
                  .message = fmt::format("after {}, the graph of each was still in memory",
                                         counted(process.old_graphs.back().step, "step")),
                  .context = "Nothing is raised, but memory grows in every step.",
                  .cause = {.label = "The line that keeps them was not seen"},
                  .fixes = {"keep only .item() or .detach() of a tensor that outlives its step"}};
  std::span<const Step> steps = process.steps;
  const auto has_ops = [&](const Step& each) { return process.has_ops_in(each.step); };
  while (steps.size() > kStepsCompared && !std::ranges::all_of(steps.last(kStepsCompared + 1), has_ops))
    steps = steps.first(steps.size() - 1);
  if (steps.size() <= kStepsCompared) return finding;
  steps = steps.last(kStepsCompared + 1);
  const ValueGraph graph(process, steps.front().ordinal, steps.back().ordinal);
  const Ordinal start = steps[kStepsCompared - 1].ordinal;
  if (const std::optional<Site> chain = find_chain(graph, start)) {
    finding.cause = {CauseKind::KeptTensor, "This joins each step's graph to those of all before", *chain};
    finding.fixes = {"take .detach() of this step's value before it goes in here"};
    return finding;
  }
  for (const Site& append : find_appends(graph, steps.front().ordinal, process.backwards.back().stack)) {
    if (finding.cause.kind == CauseKind::Unknown) {
      finding.cause = {CauseKind::KeptTensor, "This stores a tensor together with its graph", append};
      finding.fixes = {"store its .item() or .detach()"};
    } else {
      finding.story.push_back({Role::Carried, "So may this", append});
    }
  }
  return finding;
}

Finding explain_failed_copy(const Process& process, const Failure& failure) {
  const Site copied = process.site(failure.stack);
  const Event event = process.trace.event_at(failure.ordinal).value_or(Event{});
  const Making making = event.inputs.empty() ? Making{} : making_of(process, event.inputs[0].id, failure.ordinal);
  Finding finding{.kind = FindingKind::GraphKept,
                  .message = fmt::format("what is copied at {} holds a tensor with a graph", copied.brief()),
                  .context = "PyTorch stopped there, because it copies and pickles only leaves.",
                  .step = process.step_count,
                  .cause = {.label = "The op that made the tensor was not seen"},
                  .story = {{Role::Failed, "and the copy meets it here", copied}},
                  .fixes = {"store its .detach()", "or copy the model's state_dict() in place of the model"}};
  if (making.ordinal == 0) return finding;
  finding.cause = {CauseKind::KeptTensor, "The tensor is kept here", find_store(process, making.op.stack)};
  if (process.code.is_inside(making.op.stack, "/nn/utils/")) {
    finding.cause.label = "This call computes a weight anew, which the module then keeps";
    finding.fixes[0] = "use the form in torch.nn.utils.parametrizations, which keeps no computed weight";
  }
  return finding;
}

}  // namespace

template <>
RuleResult check<FindingKind::GraphKept>(const Job& job) {
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    if (const Failure* failure = process->fatal_failure();
        failure != nullptr && tells_of(failure->message, TorchError::CopiedGraph)) {
      result.add(*process, explain_failed_copy(*process, *failure));
    } else if (grows_steadily(*process)) {
      result.add(*process, explanations.get("", [&] { return std::vector{explain_growth(*process)}; })[0]);
    }
  }
  return result;
}

}  // namespace gradblame
