// An FSDP unit was built, read or sent backward in a state that does not allow it, or backward left it unfinished.
#include "analyzer/advice/faults/fsdp_state.h"

#include <fmt/core.h>

#include "analyzer/causes/wrappers.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

std::optional<MixedUnitFault> mixed_requires_grad(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || process.wraps.empty() || !tells_of(failure->message, TorchError::MixedRequiresGrad))
    return std::nullopt;
  const Wrap& wrap = process.wraps.back();
  if (wrap.frozen.empty()) return std::nullopt;
  const auto switches = process.switches_before(wrap.ordinal);
  const auto freeze = switches.find(wrap.frozen.back());
  return MixedUnitFault{wrap, freeze != switches.end() ? freeze->second.stack : wrap.stack};
}

// The unit is not told, so all that FSDP was given count.
std::optional<ReboundFault> rebound_parameters(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr) return std::nullopt;
  ParameterList given = process.wraps.empty() ? ParameterList() : process.wraps.back().parameters;
  for (const auto& [number, unit] : process.units) {
    std::ranges::copy_if(unit.parameters, std::back_inserter(given),
                         [&](ParameterId id) { return !has_parameter(given, id); });
  }
  const bool is_cast = tells_of(failure->message, TorchError::MixedTypes);
  if (!is_cast && !tells_of(failure->message, TorchError::ShapeChanged)) return std::nullopt;
  const Rebinding last = (is_cast ? last_cast : last_assignment_to_data)(process, given, failure->ordinal);
  if (last.stack == 0 || (is_cast && last.parameters.size() == given.size())) return std::nullopt;
  return ReboundFault{*failure, last, is_cast};
}

uint32_t unit_holding(const Process& process, ParameterId id) {
  for (const auto& [number, unit] : process.units) {
    if (has_parameter(unit.parameters, id)) return number;
  }
  return 0;
}

std::optional<ShardReadFault> read_while_sharded(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || process.last_failed_op == 0) return std::nullopt;
  const ValueGraph graph(process,
                         process.backwards.size() < 2 ? 1 : process.backwards[process.backwards.size() - 2].begin,
                         process.last_failed_op);
  const NodeId failed = graph.node_at(process.last_failed_op);
  if (failed == kNone) return std::nullopt;
  const ValueNode& op = graph.node(failed);
  if (process.code.line_key(op.stack) != process.code.line_key(failure->stack)) return std::nullopt;
  std::vector<ValueEdge> read(graph.inputs(failed).begin(), graph.inputs(failed).end());
  for (const ValueEdge& edge : graph.inputs(failed)) {  // And one op back, for `weight.T`.
    if (edge.from != kNone && graph.inputs(edge.from).size() == 1) read.push_back(graph.inputs(edge.from)[0]);
  }
  for (const ValueEdge& edge : read) {
    const uint32_t unit = edge.parameter != kNone ? unit_holding(process, edge.parameter) : 0;
    if (unit != 0 && !is_gathered(process, unit, process.last_failed_op))
      return ShardReadFault{*failure, op, unit, edge.parameter,
                            call_into(process, op.stack, process.units.at(unit).module)};
  }
  return std::nullopt;
}

std::optional<SecondRootFault> inner_unit_ran_first(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || !tells_of(failure->message, TorchError::SecondRoot)) return std::nullopt;
  const std::optional<Event> first = first_unit_activity(process);
  if (!first) return std::nullopt;
  const StackId entry = call_into(process, first->stack, process.units.rbegin()->second.module);
  return SecondRootFault{*failure, first->subject, entry != 0 ? entry : first->stack};
}

// Finds what put one backward wrong, from the states that the units went through.
class BackwardExaminer {
 public:
  BackwardExaminer(const Process& process, size_t index)
      : process_(process),
        index_(index),
        backward_(process.backwards[index]),
        graph_(ValueGraph::leading_to(process, index)),
        history_(unit_history(process, graph_.forward_start(index), backward_)) {}

  std::optional<UnitBackwardFault> examine() const {
    for (const auto find :
         {&BackwardExaminer::inside_forward, &BackwardExaminer::late_freeze, &BackwardExaminer::overwritten_output,
          &BackwardExaminer::unreturned_output, &BackwardExaminer::second_backward}) {
      if (std::optional<UnitBackwardFault> found = (this->*find)()) return found;
    }
    return std::nullopt;
  }

 private:
  using enum UnitBackwardFault::Reason;

  UnitBackwardFault fault(UnitBackwardFault::Reason reason, uint32_t unit, const ValueNode& blamed) const {
    return {reason, index_, unit, history_.at(unit), blamed};
  }

  std::optional<UnitBackwardFault> inside_forward() const {
    for (const auto& [unit, history] : history_) {
      if (history.in_forward_at_backward) return fault(InsideForward, unit, {.stack = backward_.stack});
    }
    return std::nullopt;
  }

  std::optional<UnitBackwardFault> late_freeze() const {
    if (!tells_of(backward_.error, TorchError::RequiresGradChanged)) return std::nullopt;
    const auto switches = process_.switches_before(backward_.begin);
    for (const auto& [unit, history] : history_) {
      for (const ParameterId id : process_.units.at(unit).parameters) {
        if (!switches.contains(id) || history.returned_at == 0) continue;
        const Switch& change = switches.at(id);
        if (change.ordinal < history.returned_at) continue;
        const auto at_forward = process_.switches_before(history.returned_at);
        const bool was_trainable = !at_forward.contains(id) || at_forward.at(id).trainable;
        if (change.trainable != was_trainable)
          return fault(was_trainable ? FrozenLate : UnfrozenLate, unit, {.stack = change.stack});
      }
    }
    return std::nullopt;
  }

  std::optional<UnitBackwardFault> overwritten_output() const {
    for (const auto& [unit, history] : history_) {
      if (history.began_backward) continue;
      for (NodeId id = 0; id < graph_.nodes().size(); ++id) {
        if (graph_.node(id).ordinal < history.first_returned_at) continue;
        for (const ValueEdge& edge : graph_.inputs(id)) {
          if (edge.written() && history.returned.contains(edge.tensor))
            return fault(OutputOverwritten, unit, graph_.node(id));
        }
      }
    }
    return std::nullopt;
  }

  // Outer units are numbered last, and theirs is the output that the user must return.
  std::optional<UnitBackwardFault> unreturned_output() const {
    for (auto entry = history_.rbegin(); entry != history_.rend(); ++entry) {
      const auto& [unit, history] = *entry;
      if (history.began_backward || history.returned_at == 0) continue;
      const NodeId made =
          hidden_output(graph_, graph_.losses(backward_), process_.units.at(unit).module, history.returned);
      if (made != kNone) return fault(OutputHidden, unit, graph_.node(made));
    }
    return std::nullopt;
  }

  std::optional<UnitBackwardFault> second_backward() const {
    if (index_ == 0 || !backward_.failed() || tells_of(backward_.error, TorchError::GraphFreed)) return std::nullopt;
    const Backward& earlier = process_.backwards[index_ - 1];
    for (const auto& [unit, history] : history_) {
      const bool ran_before_earlier = history.returned_at != 0 && history.returned_at <= earlier.begin;
      if (ran_before_earlier && !process_.units.at(unit).parameters.empty())
        return fault(SecondBackward, unit, {.stack = earlier.stack});
    }
    return std::nullopt;
  }

  const Process& process_;
  size_t index_;
  Backward backward_;
  ValueGraph graph_;
  std::map<uint32_t, UnitHistory> history_;
};

bool is_for_another_rule(const Backward& backward) {
  return tells_of(backward.error, TorchError::Overwritten) || tells_of(backward.error, TorchError::NoGradFn) ||
         tells_of(backward.error, TorchError::OutOfMemory) || tells_of(backward.error, TorchError::NoDerivative) ||
         is_about_a_peer(backward.error);
}

std::vector<Finding> examine_units(const Process& process) {
  if (const auto fault = mixed_requires_grad(process)) return {describe(process, *fault)};
  if (const auto fault = rebound_parameters(process)) return {describe(process, *fault)};
  if (process.units.empty()) return {};
  const std::optional<size_t> suspect = first_unsettled_backward(process);
  if (suspect && !is_for_another_rule(process.backwards[*suspect])) {
    if (const auto fault = BackwardExaminer(process, *suspect).examine()) return {describe(process, *fault)};
  }
  if (const auto fault = read_while_sharded(process)) return {describe(process, *fault)};
  if (const auto fault = inner_unit_ran_first(process)) return {describe(process, *fault)};
  return {};
}

}  // namespace

template <>
RuleResult check<FindingKind::FsdpState>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    const std::string likeness =
        fmt::format("{} {} {}", process->backward_count, process->collectives.size(), process->failures.size());
    for (Finding& finding : explanations.get(*process, likeness, [&] { return examine_units(*process); }))
      result.add(*process, std::move(finding));
  }
  return result;
}

}  // namespace gradblame
