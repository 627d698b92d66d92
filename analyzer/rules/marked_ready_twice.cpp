// DDP was told twice in one backward that a parameter was ready.
#include "analyzer/advice/faults/marked_ready_twice.h"

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/causes/wrappers.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

std::vector<ReadyTwiceFault::Arrival> arrivals_of(const Process& process, const Reduction& reduction,
                                                  const Backward& failed, ParameterId id) {
  std::vector<ReadyTwiceFault::Arrival> arrivals, open;
  process.trace.visit(reduction.armed, failed.end, [&](Ordinal ordinal, const Event& event) {
    if (event.kind == Kind::BackwardBegin)
      open.push_back({event.stack, event.value != 0 && event.value < ordinal ? ordinal - event.value : 0});
    if (event.kind == Kind::BackwardEnd && !open.empty()) open.pop_back();
    if (event.kind != Kind::Gradient || open.empty()) return;
    if (!event.inputs.empty() && event.inputs[0].id == process.parameters[id].tensor) arrivals.push_back(open.back());
  });
  return arrivals;
}

void find_why_taken_for_unused(const Process& process, const Wrap* wrap, ReadyTwiceFault& fault) {
  const ValueGraph graph = ValueGraph::leading_to(process, fault.backward);
  const StackId read = first_read(graph, fault.backward, fault.parameter);
  if (wrap == nullptr || !process.code.has_module(read, wrap->wrapper)) {
    const StackId entry = wrap != nullptr ? call_into(process, read, wrap->module) : 0;
    fault.reason = ReadyTwiceFault::Reason::UsedOutsideForward;
    fault.blamed_at = entry != 0 ? entry : read;
    return;
  }
  const NodeId hidden = hidden_output(graph, graph.losses(process.backwards[fault.backward]), wrap->wrapper, {});
  if (hidden == kNone) return;
  fault.reason = ReadyTwiceFault::Reason::OutputHidden;
  fault.blamed_op = graph.node(hidden).ordinal;
  fault.blamed_at = graph.node(hidden).stack;
}

ReadyTwiceFault examine_second_mark(const Process& process, const Reduction& reduction) {
  const size_t index = reduction.last_backward;
  const ParameterId id = process.list(reduction.marked).back();
  ReadyTwiceFault fault{index, id, arrivals_of(process, reduction, process.backwards[index], id)};
  const auto nested = std::find_if(fault.arrivals.rbegin(), fault.arrivals.rend(),
                                   [](const auto& each) { return each.nested_in != 0; });
  if (nested != fault.arrivals.rend()) {
    fault.reason = ReadyTwiceFault::Reason::ReentrantCheckpoint;
    fault.blamed_op = nested->nested_in;
  } else if (fault.arrivals.size() > 1) {
    fault.reason = ReadyTwiceFault::Reason::EarlierBackward;
    fault.blamed_at = fault.arrivals[0].backward;
  } else {
    find_why_taken_for_unused(process, wrap_of(process, reduction.reducer), fault);
  }
  return fault;
}

}  // namespace

template <>
RuleResult check<FindingKind::MarkedReadyTwice>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    for (const Reduction& reduction : process->reductions.representatives()) {
      if (reduction.marked == 0 || reduction.last_backward == kNone) continue;
      const Backward& backward = process->backwards[reduction.last_backward];
      if (!tells_of(backward.error, TorchError::ReadyTwice)) continue;
      const auto tell = [&] { return std::vector{describe(*process, examine_second_mark(*process, reduction))}; };
      result.add_about_parameters(*process, explanations.get(*process, likeness_of(*process, backward, {}), tell)[0]);
      break;
    }
  }
  return result;
}

}  // namespace gradblame
