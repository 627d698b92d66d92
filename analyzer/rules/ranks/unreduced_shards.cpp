#include "analyzer/rules/ranks/unreduced_shards.h"

#include <set>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/causes/wrappers.h"

namespace gradblame {
namespace {

bool fsdp_reduced(const Process& process, const Backward& backward, const Step& step) {
  const auto is_for_gradients = [&](trace::StringId purpose) { return process.trace.text(purpose) == "gradients"; };
  for (const Collective& call : process.collectives_in(backward.begin, step.ordinal)) {
    if (call.purpose != 0 ? is_for_gradients(call.purpose) : call.ordinal < backward.end) return true;
  }
  // FSDP can be given a way to reduce that dispatches no collective.
  bool began = false;
  process.trace.visit(backward.begin, step.ordinal, [&](Ordinal, const Event& event) {
    began = began || (event.kind == Kind::Payload && is_for_gradients(event.name));
  });
  return began;
}

// With `failed`, the step raised an error, and what it holds is not known.
std::optional<UnreducedShards> unreduced_at(const Process& process, const Step& step, bool failed) {
  const uint32_t index = process.backward_before(step.ordinal);
  if (index == kNone) return std::nullopt;
  const Backward& backward = process.backwards[index];
  const bool left_gradients = backward.completed() && backward.accumulates() && backward.end <= step.ordinal;
  if (!left_gradients || fsdp_reduced(process, backward, step)) return std::nullopt;
  ParameterList kept = process.list(backward.reached);
  const std::set<ParameterId> stepped(process.list(step.trainable).begin(), process.list(step.trainable).end());
  std::erase_if(
      kept, [&](ParameterId id) { return !process.parameters[id].is_sharded || !(failed || stepped.contains(id)); });
  if (kept.empty()) return std::nullopt;
  const StackId read = first_read(ValueGraph::leading_to(process, index), index, kept[0]);
  const StackId entry = call_into(process, read, process.root_of(process.parameters[kept[0]].module));
  return UnreducedShards{step, failed, index, entry != 0 ? entry : backward.stack, kept};
}

}  // namespace

std::optional<UnreducedShards> find_unreduced_shards(const Process& process) {
  if (process.units.empty() || process.has_gaps || !process.unobserved.empty()) return std::nullopt;
  for (const Step& step : process.steps) {
    if (std::optional<UnreducedShards> fault = unreduced_at(process, step, false)) return fault;
  }
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || !process.code.has_frame(failure->stack, FrameRole::OptimizerBase)) return std::nullopt;
  return unreduced_at(process, {.ordinal = failure->ordinal, .stack = failure->stack, .step = process.step_count + 1},
                      true);
}

}  // namespace gradblame
