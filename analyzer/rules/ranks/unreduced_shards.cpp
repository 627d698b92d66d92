#include "analyzer/rules/ranks/unreduced_shards.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/causes/wrappers.h"

namespace gradblame {
namespace {

bool fsdp_reduced(const Process& process, const Backward& backward, const Step& step) {
  auto call = std::partition_point(process.collectives.begin(), process.collectives.end(),
                                   [&](const Collective& each) { return each.ordinal < backward.begin; });
  for (; call != process.collectives.end() && call->ordinal < step.ordinal; ++call) {
    if (call->purpose != 0 ? process.trace.text(call->purpose) == "gradients" : call->ordinal < backward.end)
      return true;
  }
  // FSDP can be given a way to reduce that dispatches no collective.
  bool began = false;
  process.trace.visit(backward.begin, step.ordinal, [&](Ordinal, const Event& event) {
    began = began || (event.kind == Kind::Payload && process.trace.text(event.name) == "gradients");
  });
  return began;
}

// With `failed`, the step raised an error, and what it holds is not known.
std::optional<Finding> examine(const Process& process, const Step& step, bool failed) {
  const auto next = std::partition_point(process.backwards.begin(), process.backwards.end(),
                                         [&](const Backward& each) { return each.begin < step.ordinal; });
  if (next == process.backwards.begin()) return std::nullopt;
  const auto index = static_cast<size_t>(next - process.backwards.begin() - 1);
  const Backward& backward = process.backwards[index];
  if (!backward.completed() || !backward.accumulates() || backward.end > step.ordinal ||
      fsdp_reduced(process, backward, step))
    return std::nullopt;
  ParameterList kept = process.list(backward.reached);
  const std::set<ParameterId> stepped(process.list(step.trainable).begin(), process.list(step.trainable).end());
  std::erase_if(
      kept, [&](ParameterId id) { return !process.parameters[id].is_sharded || !(failed || stepped.contains(id)); });
  if (kept.empty()) return std::nullopt;
  const StackId read = first_read(ValueGraph::leading_to(process, index), index, kept[0]);
  const StackId entry = call_into(process, read, process.root_of(process.parameters[kept[0]].module));
  return Finding{
      .kind = FindingKind::UnsyncedGradients,
      .message =
          fmt::format("took the step at {} before FSDP had reduced their gradients", process.site(step.stack).brief()),
      .context = failed ? "The step failed, because the gradients were whole and the parameters only shards."
                        : "Nothing is raised, but the shards that the optimizer holds lack this backward's gradients.",
      .parameters = process.names(kept),
      .step = step.step,
      .cause = {CauseKind::NoSync, "The last pass before the optimizer's step ran here, with syncing switched off",
                process.site(entry != 0 ? entry : backward.stack)},
      .fixes = {process.parameters[kept[0]].is_under_fsdp2
                    ? "call set_requires_gradient_sync(True) before the last backward of each window"
                    : "leave no_sync() for the last micro-batch of each window, the one just before the step"},
      .focus = {.backward = index}};
}

}  // namespace

std::optional<Finding> find_unreduced_shards(const Process& process) {
  if (process.units.empty() || process.has_gaps || !process.unobserved.empty()) return std::nullopt;
  for (const Step& step : process.steps) {
    if (std::optional<Finding> finding = examine(process, step, false)) return finding;
  }
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || !process.code.has_file(failure->stack, "/optim/optimizer.py")) return std::nullopt;
  return examine(process, {.ordinal = failure->ordinal, .stack = failure->stack, .step = process.step_count + 1}, true);
}

}  // namespace gradblame
