#include "analyzer/rules/values/non_finite_causes.h"

#include <utility>

#include "analyzer/causes/non_finite_origins.h"
#include "analyzer/causes/unread_values.h"
#include "analyzer/graph/origins.h"
#include "analyzer/graph/regions.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

constexpr Ordinal kOpsBeforeOldTensor = 100'000;
constexpr int kMostEarlierGraphs = 4;

bool has_class(uint16_t classes, uint16_t wanted) { return (classes & wanted) != 0; }

// Follows a NaN or Inf back from where it did harm, through earlier backwards and steps if need be.
class OnsetTracer {
 public:
  explicit OnsetTracer(const Onset& onset) : process_(*onset.process), fault_{.step = onset.step} {
    if (onset.harm == Onset::Harm::Stuck && process_.scaler_updates > 0) {
      follow_backward(static_cast<uint32_t>(process_.with_ops_like(onset.backward)));  // The weights are still good.
      if (began<Unlocated>()) follow_recurrence(onset.backward);
    } else if (onset.backward != kNone) {
      follow_backward(onset.backward);
      if (began<Unlocated>() && onset.spoiler == nullptr) follow_recurrence(onset.backward);
    } else if (onset.spoiler != nullptr) {
      follow_step(*onset.spoiler, onset.spoiled);
    } else {
      follow_test(onset.tested);
    }
  }

  const NonFiniteFault& fault() const { return fault_; }

 private:
  using Type = NonFiniteOrigin::Type;
  using Symptom = NonFiniteFault::Symptom;
  using Unlocated = NonFiniteFault::Unlocated;
  using Shows = Unlocated::Shows;
  using InForward = NonFiniteFault::InForward;
  using InDerivative = NonFiniteFault::InDerivative;
  using InMaskedEntries = NonFiniteFault::InMaskedEntries;
  using InInput = NonFiniteFault::InInput;
  using WithoutTargets = NonFiniteFault::WithoutTargets;

  template <class Source>
  bool began() const {
    return std::holds_alternative<Source>(fault_.source);
  }

  void set_symptom(Symptom symptom, uint16_t classes) {
    fault_.symptom = symptom;
    fault_.symptom_classes = classes;
  }

  void blame(const ValueNode& op, const NonFiniteFault::Source& source) {
    fault_.op = op;
    fault_.source = source;
  }

  void follow_backward(uint32_t index) {
    const Backward& backward = process_.backwards[index];
    fault_.step = backward.step;
    fault_.focus.backward = index;
    fault_.parameters = process_.list(backward.non_finite);
    const NonFiniteOrigins origins(ValueGraph::leading_to(process_, index));
    if (backward.loss_classes == 0) return follow_derivative(origins, backward);
    set_symptom(Symptom::Loss, backward.loss_classes);
    const NodeId loss = origins.graph().node_at(backward.begin);
    if (const std::optional<NonFiniteOrigin> origin = loss != kNone ? origins.of_inputs(loss) : std::nullopt) {
      const bool is_observed = origins.classes().has_any() || origins.graph().node(origin->node).is_compiled();
      const bool is_only_loss = origin->node == loss && origin->type == Type::Outside;
      if (is_observed && !is_only_loss) return follow_origin(origins, *origin);
    }
    blame({.stack = backward.stack}, Unlocated{Shows::InLoss});
  }

  // While the weights stay good, the same NaN comes again, and the recorder then reads a device's backward in full.
  void follow_recurrence(uint32_t first) {
    const auto later = Folded<Backward>::Range{process_.backwards.from(first), process_.backwards.end()};
    const auto full = std::ranges::find_if(later, [](const Backward& each) { return each.has_all_values(); });
    if (full == later.begin() || full == later.end() ||
        !std::all_of(later.begin(), full + 1, std::mem_fn(&Backward::is_non_finite)))
      return;
    const NonFiniteFault without_line = std::exchange(fault_, {});
    follow_backward(first + static_cast<uint32_t>(full - later.begin()));
    // With an optimizer that is not seen, it may be the weights after all.
    const bool is_op =
        began<InForward>() || began<InDerivative>() || began<InMaskedEntries>() || began<WithoutTargets>();
    if (!is_op) fault_ = without_line;
    fault_.step = without_line.step;
  }

  void follow_test(Ordinal tested) {
    const uint32_t last = process_.backward_before(tested);
    const NonFiniteOrigins origins(ValueGraph(process_, last != kNone ? process_.backwards[last].begin : 1, tested));
    const NonFiniteOrigin* origin = origins.of_result(origins.graph().node_at(tested));
    set_symptom(Symptom::ForwardValue, origin != nullptr ? origin->classes : 0);
    if (origin != nullptr) follow_origin(origins, *origin);
  }

  void follow_derivative(const NonFiniteOrigins& origins, const Backward& backward) {
    set_symptom(Symptom::Gradients, backward.failed() ? uint16_t{Operand::kNaN} : backward.turned.classes);
    const NodeId node = origins.graph().node_at(backward.failed() ? backward.failed_op : backward.turned.op);
    if (backward.is_compiled) return blame({.stack = backward.stack}, Unlocated{Shows::AfterCompiledBackward});
    if (node == kNone || backward.turned.is_only_first_seen) return follow_unread_derivative(origins, backward, node);
    const NodeId derived = derived_op(origins.graph(), node);
    if (derived == node) return blame_derivative(origins, node, backward.turned.classes);
    fault_.focus.cause = origins.graph().node(derived).ordinal;
    blame(
        origins.graph().node(derived),
        InDerivative{InDerivative::Reason::Second, numerics::second_order_hazard(origins.graph().node(derived).name)});
  }

  // An op that autograd.grad ran belongs to the forward op that it is a part of the derivative of.
  static NodeId derived_op(const ValueGraph& graph, NodeId node) {
    while (graph.node_at(graph.node(node).derives) != kNone) node = graph.node_at(graph.node(node).derives);
    return node;
  }

  void blame_derivative(const NonFiniteOrigins& origins, NodeId node, uint16_t classes) {
    using Reason = InDerivative::Reason;
    const ValueNode& op = origins.graph().node(node);
    fault_.focus.cause = op.ordinal;
    fault_.focus.classes = classes;
    const NonFiniteOrigin* masked = op.kind == Kind::Op ? origins.of_result(node) : nullptr;
    const std::optional<numerics::Hazard> hazard = numerics::backward_hazard(op.name);
    const bool has_masked_entries = masked != nullptr && masked->is_certain;
    if (has_masked_entries && !(hazard && masked->type == Type::Constant))
      return blame_masked_entries(origins, node, *masked);
    if (hazard) return blame(op, InDerivative{Reason::Hazard, hazard});
    if (op.kind != Kind::Function)
      return blame(op, InDerivative{has_class(classes, Operand::kHalf) ? Reason::HalfOverflow : Reason::Unknown});
    if (!op.is_compiled()) return blame(op, InDerivative{Reason::Function});
    blame({.stack = call_of_region(origins.graph(), node)}, Unlocated{Shows::AfterCompiledBackward});
  }

  // `seen` is the op at whose derivative it first showed, if any.
  void follow_unread_derivative(const NonFiniteOrigins& origins, const Backward& backward, NodeId seen) {
    if (backward.non_finite == 0) return blame({.stack = backward.stack}, Unlocated{Shows::InBackward});
    const ParameterId first = process_.list(backward.non_finite)[0];
    if (const NodeId node = unread_op_on_hidden_values(origins, backward, first); node != kNone) {
      fault_.focus.cause = origins.graph().node(node).ordinal;
      return blame_masked_entries(origins, node, *origins.of_result(node));
    }
    if (seen == kNone) return blame({.stack = backward.stack}, Unlocated{Shows::InGradient});
    blame(origins.graph().node(seen), Unlocated{Shows::AtDerivative});
  }

  void blame_masked_entries(const NonFiniteOrigins& origins, NodeId node, const NonFiniteOrigin& origin) {
    const ValueNode& op = origins.graph().node(node);
    fault_.classes = origins.classes().of_result(node);
    InMaskedEntries entries{.source = origins.graph().node(origin.mask != kNone ? origin.mask : origin.node).stack,
                            .are_computed = origin.type == Type::Op || origin.type == Type::Constant};
    if (origin.node == node && origin.type == Type::Op)
      entries.hazard =
          origin.mask != kNone ? numerics::masked_hazard(op.name) : numerics::forward_hazard(op.name, fault_.classes);
    blame(op, entries);
  }

  void follow_origin(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueGraph& graph = origins.graph();
    const ValueNode& op = graph.node(origin.node);
    fault_.focus.cause = op.ordinal;
    fault_.classes = origin.classes;
    switch (origin.type) {
      case Type::Op:
        blame_forward_op(origins, origin);
        break;
      case Type::Constant:
        blame(op, InForward{InForward::Reason::MaskedEntryUsed});
        break;
      case Type::Parameter:
        return follow_parameter(op, origin.parameter);
      case Type::Gradient:
        if (const uint32_t last = process_.backward_before(op.ordinal);
            last != kNone && process_.backwards[last].is_non_finite() && ++depth_ <= kMostEarlierGraphs)
          return follow_backward(last);
        [[fallthrough]];
      case Type::Received:
        return blame(op, Unlocated{Shows::FromAnotherRank});
      case Type::Unread: {
        const auto [first, last, finite] = unread_stretch_before(origins, origin.node);
        return blame(op, Unlocated{Shows::AfterUnreadOps, first, last,
                                   finite != kNone ? std::optional(graph.node(finite)) : std::nullopt});
      }
      case Type::Uninitialised:
        blame(op, InInput{.reason = InInput::Reason::UninitialisedMemory, .made_at = graph.node(origin.mask).stack});
        break;
      case Type::Outside: {
        if (follow_old_tensor(origin.tensor, graph.node(0).ordinal)) return;
        const ParameterId written = origins.classes().parameter_written_by(origin.node);
        const Meaning* buffer = process_.meaning(origin.tensor);
        blame(op, written != kNone
                      ? InInput{InInput::Reason::LoadedWeights, written}
                      : InInput{InInput::Reason::Data,
                                buffer != nullptr && !buffer->parameters.empty() ? buffer->parameters[0] : kNone});
        break;
      }
    }
    if (origin.turned != kNone) fault_.turned_nan = graph.node(origin.turned);
  }

  // It may have been computed long before, as when a data set is normalised once.
  bool follow_old_tensor(TensorId tensor, Ordinal before) {
    Making making = making_of(process_, tensor, before);
    for (int views = 0; making.is_view() && views < kMostEarlierGraphs; ++views)
      making = making_of(process_, making.op.inputs[0].id, making.ordinal);
    if (making.ordinal == 0 || ++depth_ > kMostEarlierGraphs) return false;
    const NonFiniteOrigins origins(
        ValueGraph(process_, making.ordinal - std::min(making.ordinal - 1, kOpsBeforeOldTensor), making.ordinal));
    const NonFiniteOrigin* origin = origins.of_result(origins.graph().node_at(making.ordinal));
    if (origin != nullptr) follow_origin(origins, *origin);
    return origin != nullptr;
  }

  void blame_forward_op(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueGraph& graph = origins.graph();
    const ValueNode& op = graph.node(origin.node);
    if (op.is_compiled())
      return blame({.stack = call_of_region(graph, origin.node)}, Unlocated{Shows::AfterCompiledForward});
    if (op.kind == Kind::Function) return blame(op, InForward{InForward::Reason::Function});
    if (const NodeId derived = derived_op(graph, origin.node); derived != origin.node) {
      fault_.differentiated_at = op.stack;
      return blame_derivative(origins, derived, origin.classes);
    }
    if (op.has(ops::ReturnsGradients)) return blame(op, Unlocated{Shows::InBackward});
    if (const NodeId loss = loss_without_targets(origins, origin); loss != kNone) {
      fault_.focus.cause = graph.node(loss).ordinal;
      const bool had_targets = !process_.backwards.empty() && !process_.backwards[0].is_non_finite();
      return blame(graph.node(loss), WithoutTargets{op.stack, had_targets});
    }
    InForward source = failure_of_op(origins, origin);
    if (origin.mask != kNone) source.masked_at = graph.node(origin.mask).stack;
    if (source.hazard) fault_.focus.classes = origin.classes;
    const std::optional<NonFiniteFault::Diverged> growth =
        source.reason == InForward::Reason::HugeInput ? growth_before(op.ordinal) : std::nullopt;
    blame(op, growth ? NonFiniteFault::Source(*growth) : source);
  }

  // Zero is divided by zero, and the first is the sum of a loss that ignores some targets. So it has ignored them all.
  static NodeId loss_without_targets(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueGraph& graph = origins.graph();
    if (!graph.node(origin.node).has(ops::Quotient) || !has_class(origin.classes, Operand::kNaN)) return kNone;
    for (NodeId node = origin.node; !graph.inputs(node).empty() && (node = graph.inputs(node)[0].from) != kNone;) {
      const bool is_zero = has_class(origins.classes().of_result(node), Operand::kZero);
      if (is_zero && graph.node(node).has(ops::IgnoresTargets)) return node;
      if (!is_zero && !graph.node(node).has(ops::OnlyReshapes)) break;
    }
    return kNone;
  }

  // Without it, one huge record in the data would look the same.
  std::optional<NonFiniteFault::Diverged> growth_before(Ordinal overflow) const {
    constexpr uint32_t kFewestDoublings = 8;
    std::unordered_map<TensorId, uint32_t> first_exponents;
    NonFiniteFault::Diverged most;
    process_.trace.visit_landmarks_of({Kind::GradientValues}, [&](Ordinal ordinal, const Event& event) {
      const Meaning* meaning = event.inputs.empty() ? nullptr : process_.meaning(event.inputs[0].id);
      if (meaning == nullptr || meaning->parameters.empty() || event.subject == 0 || ordinal - event.value > overflow)
        return;
      const uint32_t first = first_exponents.try_emplace(event.inputs[0].id, event.subject).first->second;
      const uint32_t optimizer = process_.parameters[meaning->parameters[0]].history.optimizer;
      if (optimizer != 0 && event.subject > first + most.doublings) most = {optimizer, event.subject - first};
    });
    return most.doublings >= kFewestDoublings ? std::optional(most) : std::nullopt;
  }

  InForward failure_of_op(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) const {
    using enum InForward::Reason;
    const ValueGraph& graph = origins.graph();
    const ValueNode& op = graph.node(origin.node);
    uint16_t inputs = 0;
    NodeId feeder = kNone;  // It made the last operand.
    for (const ValueEdge& edge : graph.inputs(origin.node)) {
      inputs |= origins.classes().of_input(origin.node, edge);
      feeder = origins.classes().source_of(edge).from;
    }
    const std::string_view feeder_name = feeder != kNone ? graph.node(feeder).name : "";
    const bool is_masked = origin.mask != kNone;
    const bool is_half_overflow = has_class(origin.classes, Operand::kHalf) && has_class(origin.classes, Operand::kInf);
    if (has_class(inputs, Operand::kHuge) && !is_masked && !is_half_overflow) return {HugeInput};
    const auto is_non_finite = [&](const ValueEdge& edge) { return origins.of_result(edge.from) != nullptr; };
    if (op.has(ops::Logarithm) && ops::has(feeder_name, ops::Softmax) &&
        std::ranges::any_of(graph.inputs(feeder), is_non_finite))
      return {LogOfMaskedEntry};
    if (const auto hazard = is_masked ? numerics::masked_hazard(op.name)
                                      : numerics::forward_hazard(op.name, origin.classes, feeder_name))
      return {Hazard, hazard};
    if (is_masked) return {MaskTurnedNan};
    if (is_half_overflow) return {HalfOverflow};
    return {op.has(ops::Product) ? BadScalar : Unknown};
  }

  void follow_parameter(const ValueNode& reader, ParameterId id) {
    const Parameter& parameter = process_.parameters[id];
    // Weights are read only at some steps, so the step that spoiled this one may have passed unnoticed.
    auto step = std::ranges::lower_bound(process_.steps, reader.ordinal, {}, &Step::ordinal);
    while (!has_class(parameter.values.first_classes, Operand::kNonFinite) && step != process_.steps.begin()) {
      if (has_parameter(process_.list((--step)->with_gradient), id) && ++depth_ <= kMostEarlierGraphs)
        return follow_step(*step, {id});
    }
    const std::optional<Switch> creation = last_switch_of(process_, parameter.tensor, reader.ordinal);
    const StackId made = creation && creation->trainable ? creation->stack : parameter.declared_at;
    if (process_.code.code_at(made).call(api::kUninitialized) != nullptr)
      return blame(reader, InInput{InInput::Reason::UninitialisedParameter, id, made});
    blame(reader, InInput{InInput::Reason::Parameter, id, parameter.declared_at});
  }

  bool is_replayed(const Step& step) const {
    const uint32_t last = process_.backward_before(step.ordinal);
    bool has_replay = false;
    process_.trace.visit(
        last != kNone ? process_.backwards[last].end : 1, step.ordinal, [&](Ordinal, const Event& event) {
          has_replay =
              has_replay || (event.kind == Kind::Op && ops::has(process_.trace.text(event.name), ops::ReplaysGraph));
        });
    return has_replay;
  }

  void follow_step(const Step& step, const ParameterList& spoiled) {
    const ParameterValues& values = process_.parameters[spoiled[0]].values;
    fault_.step = step.step;
    fault_.parameters = spoiled;
    fault_.focus = {};
    if (is_replayed(step)) {
      set_symptom(Symptom::WeightsAfterReplay, values.spoiled_classes);
      return blame({.stack = step.stack}, Unlocated{Shows::AfterGraphReplay});
    }
    if (const uint32_t last = process_.backward_before(step.ordinal); last != kNone) {
      fault_.focus.backward = last;
      if (follow_change_of_gradients(process_.backwards[last].end, step.ordinal)) return;
    }
    set_symptom(Symptom::Weights, values.spoiled_classes);
    blame({.stack = step.stack},
          NonFiniteFault::InStep{step.optimizer, has_class(values.first_classes, Operand::kHalf)});
  }

  // The program's own code between backward and the step, such as a division by the gradients' norm.
  bool follow_change_of_gradients(Ordinal first, Ordinal last) {
    const NonFiniteOrigins origins(ValueGraph(process_, first, last));
    const ValueGraph& graph = origins.graph();
    const auto is_stepped = [&](const ValueEdge& edge) {
      const ValueEdge& source = origins.classes().source_of(edge);
      return source.is_gradient() || (edge.written() && source.parameter != kNone);
    };
    for (NodeId node = 0; node < graph.nodes().size(); ++node) {
      const NonFiniteOrigin* origin = origins.of_result(node);
      if (origin == nullptr || origin->type != Type::Op || std::ranges::none_of(graph.inputs(node), is_stepped))
        continue;
      set_symptom(Symptom::GradientsBeforeStep, origin->classes);
      follow_origin(origins, *origin);
      return true;
    }
    return false;
  }

  const Process& process_;
  NonFiniteFault fault_;
  int depth_ = 0;
};

}  // namespace

Finding explain_onset(const Onset& onset) { return describe(*onset.process, OnsetTracer(onset).fault()); }

}  // namespace gradblame
