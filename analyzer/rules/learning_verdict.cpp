#include "analyzer/rules/learning_verdict.h"

#include <fmt/core.h>

namespace gradblame {
namespace {

// The loop goes on, and gives no parameter a gradient: its backwards reach none, or it only steps.
std::optional<uint64_t> idle_loop_from(const Process& process) {
  constexpr std::ptrdiff_t kFewestIdle = 8;
  const auto last = std::ranges::find_if(process.backwards.rbegin(), process.backwards.rend(), &Backward::reached);
  if (last == process.backwards.rend()) return std::nullopt;
  const auto steps = std::ranges::subrange(std::ranges::upper_bound(process.steps, last->begin, {}, &Step::ordinal),
                                           process.steps.end());
  const auto is_same_call = [&](const Backward& each) { return each.stack == last->stack; };
  const bool is_idle =
      std::count_if(process.backwards.rbegin(), last, is_same_call) >= kFewestIdle ||
      std::ranges::count(steps, 0U, &Step::with_gradient) >= kFewestIdle * std::ssize(process.optimizers);
  return is_idle && (!steps.empty() || process.optimizers.empty()) ? std::optional(last->step + 1) : std::nullopt;
}

}  // namespace

RuleResult judge_learning(const Job& job, const std::string& good_end) {
  if (job.hides_training()) return {};
  size_t trained = 0, learning = 0;
  std::optional<uint64_t> stall;
  for (const TrainedParameter& each : job.learning().parameters()) {
    if (each.ever(kApplied) != Seen::Yes) continue;
    const std::optional<uint64_t> from = each.learns_nothing_from();
    ++trained;
    learning += from ? 0 : 1;
    stall = std::max(stall, from);
  }
  if (trained == 0) return {};
  if (stall && job.learning().goes_on_from(*stall)) stall.reset();
  if (!stall) stall = idle_loop_from(*job.processes[0]);
  if (!stall)
    return {.covered = {fmt::format("learning to the end ({} of {})", learning, counted(trained, "parameter"))}};
  if (!good_end.empty()) return {.covered = {"learning until " + good_end}};
  return {
      .undecided = {
          {GapKind::Undecided,
           *stall > 1 ? fmt::format("whether training goes on: no parameter was seen to learn from step {} on", *stall)
                      : "whether anything learns: no parameter was seen to",
           *stall > 1 ? "see whether the loss has converged, and else what changes at that step"
                      : "record more steps"}}};
}

}  // namespace gradblame
