#include "analyzer/rules/learning_verdict.h"

#include <fmt/core.h>

namespace gradblame {
namespace {

// The loop goes on, and gives no parameter a gradient: its backwards reach none, or it only steps.
std::optional<uint64_t> idle_loop_from(const Process& process) {
  constexpr std::ptrdiff_t kFewestIdle = 8;
  const auto last = std::ranges::find_if(process.backwards.rbegin(), process.backwards.rend(), &Backward::reached);
  if (last == process.backwards.rend()) return std::nullopt;
  const auto next = std::ranges::upper_bound(process.steps, last->begin, {}, &Step::ordinal), end = process.steps.end();
  const auto is_same_call = [&](const Backward& each) { return each.stack == last->stack; };
  const bool only_steps = next != end && std::ranges::count(next, end, 0U, &Step::with_gradient) >=
                                             kFewestIdle * std::ssize(process.optimizers);
  const bool reaches_none =
      process.optimizers.empty() && std::count_if(process.backwards.rbegin(), last, is_same_call) >= kFewestIdle;
  return only_steps || reaches_none ? std::optional(last->step + 1) : std::nullopt;
}

// Those that reached parameters after the last update, and were not taken for training.
uint64_t backwards_after_training(const Process& process) {
  uint32_t next = 0;
  for (const Parameter& each : process.parameters) {
    const Answers& applied = each.history.applied;
    if (applied.yes > 0)
      next = std::max(next, (applied.final_no.observations > 0 ? applied.final_no.last : applied.last_yes) + 1);
  }
  const bool shows_updates =
      !process.steps.empty() || (process.trace.observed(trace::Observation::Changes) && !process.ends_light);
  const auto later = process.backwards.from(next);
  return shows_updates
             ? static_cast<uint64_t>(std::ranges::count_if(later, process.backwards.end(), &Backward::reached))
             : 0;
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
  if (!stall) {
    RuleResult result{
        .covered = {fmt::format("learning to the end ({} of {})", learning, counted(trained, "parameter tensor"))}};
    if (const uint64_t after = backwards_after_training(*job.processes[0]); after >= kApplied.fewest)
      result.skip(fmt::format("the last {}, which no update follows, and which are unlike those of training",
                              counted(after, "backward pass")));
    return result;
  }
  if (!good_end.empty()) return {.covered = {"learning until " + good_end}};
  return {
      .undecided = {
          {GapKind::Undecided,
           *stall > 1 ? fmt::format("whether training goes on: no parameter was seen to learn from step {} on", *stall)
                      : "whether anything learns: no parameter was seen to",
           *stall > 1 ? "see whether the loss has converged, and else what changes then" : "record more steps"}}};
}

}  // namespace gradblame
