#include "analyzer/causes/zeros.h"

#include "analyzer/causes/inplace_layer.h"
#include "analyzer/graph/loss_terms.h"
#include "analyzer/graph/regions.h"
#include "analyzer/lore/numerics.h"
#include "analyzer/lore/ops.h"

namespace gradblame {

Zeros::Zeros(const Process& process, size_t backward)
    : process_(process),
      backward_(process.backwards[backward]),
      graph_(ValueGraph::leading_to(process, backward)),
      classes_(graph_),
      live_(graph_.ancestors(graph_.losses(backward_), true)) {}

ZeroCause Zeros::explain(ParameterId id) {
  NodeId node = graph_.node_at(process_.parameters[id].values.zeroed.op);
  if (node != kNone && graph_.node(node).is_compiled()) return explain_region(node, id);
  if (node == kNone || !depends_on(node, id)) return {};
  // An op whose input is zero only suffers from what made it so.
  const ValueEdge* input = zero_factor(node);
  if (const NodeId maker = input != nullptr ? first_zero(*input) : kNone; maker != kNone) node = maker;
  const ValueEdge* factor = ops::has(graph_.node(node).name, ops::Multiplies) ? zero_factor(node) : nullptr;
  const ValueEdge* whole = factor == nullptr ? whole_factor(node) : nullptr;
  ZeroCause cause = factor != nullptr  ? explain_product(node, classes_.source_of(*factor))
                    : whole != nullptr ? explain_product(node, *whole)
                                       : explain_op(node, id);
  cause.zeroes_its_term = zeroes_its_term(node);
  return cause;
}

ZeroCause Zeros::at(NodeId node, ZeroCause::Reason reason) const {
  const ValueNode& op = graph_.node(node);
  return {.reason = reason, .op = op.ordinal, .name = op.name, .stack = op.stack};
}

ZeroCause Zeros::explain_op(NodeId node, ParameterId id) const {
  using enum ZeroCause::Reason;
  const ValueNode& op = graph_.node(node);
  const auto is_it = [&](const ValueEdge& edge) { return classes_.source_of(edge).parameter == id; };
  ZeroCause cause = at(node, UnusedPart);
  if (numerics::flatness(op.name)) {
    cause.reason = numerics::is_flat_everywhere(op.name) ? FlatEverywhere : FlatHere;
    const ModuleId layer = stock_layer_call(process_.code, op.stack).module;
    if (is_blamed_where_built(process_, layer)) cause.stock_layer = layer;
  } else if ((process_.parameters[id].values.zeroed.classes & Operand::kHalf) != 0) {
    cause.reason = Underflow;
  } else if (op.kind == Kind::Function) {
    cause.reason = CustomBackward;
  } else if (std::ranges::any_of(graph_.inputs(node), is_it)) {
    cause.reason = Cancels;
  }
  cause.follows_weights =
      (cause.reason == FlatHere || cause.reason == UnusedPart) && (is_saturated(id) || !is_masked_by_data(node));
  return cause;
}

// A mask, an index or a label that owes nothing to the weights decides what counts in it.
bool Zeros::is_masked_by_data(NodeId node) const {
  if (graph_.node(node).has(ops::Loss) && !graph_.node(node).has(ops::IgnoresTargets)) return false;
  const std::vector<bool> computed = computed_from_parameters(graph_);
  return std::ranges::any_of(graph_.inputs(node), [&](const ValueEdge& edge) {
    return !edge.floating() && (edge.from == kNone || !computed[edge.from]);
  });
}

// A softmax that has become sure of every answer gives zeros too, but only after its gradients have dwindled.
bool Zeros::is_saturated(ParameterId id) const {
  constexpr uint32_t kFewestHalvings = 8;
  return process_.parameters[id].history.gradient.halvings() >= kFewestHalvings;
}

// Its values are not read, so only an op that is flat for every input can be named.
ZeroCause Zeros::explain_region(NodeId end, ParameterId id) {
  using enum ZeroCause::Reason;
  for (NodeId node = end; node-- > 0 && graph_.node(node).is_compiled() && !graph_.node(node).ends_region();) {
    const ValueNode& op = graph_.node(node);
    if (!live_[node] || !depends_on(node, id)) continue;
    if (process_.code.code_at(op.stack).multiplies_by_zero) return at(node, WrittenZero);
    if (numerics::flatness(op.name) && numerics::is_flat_everywhere(op.name)) return at(node, FlatEverywhere);
  }
  if (!process_.parameters[id].is_matrix()) return {};
  return {.reason = InCompiledRegion, .op = graph_.node(end).ordinal, .stack = call_of_region(graph_, end)};
}

ZeroCause Zeros::explain_product(NodeId node, const ValueEdge& zero) const {
  using enum ZeroCause::Reason;
  if (zero.parameter != kNone) {
    // One that has moved was zero only for a while, or has learned to be.
    if (process_.parameters[zero.parameter].history.moved.yes > 0) return {};
    ZeroCause cause = at(node, ZeroParameter);
    cause.factor = zero.parameter;
    cause.made_at = where_zeroed(zero.parameter);
    return cause;
  }
  const ValueNode& op = graph_.node(node);
  if (process_.code.code_at(op.stack).multiplies_by_zero) return at(node, WrittenZero);
  ZeroCause cause = at(node, zero.from == kNone && ops::has(op.name, ops::Scales) ? ZeroNumber : ZeroTensor);
  if (zero.from == kNone) return cause;
  cause.made_at = graph_.node(zero.from).stack;
  cause.follows_weights = computed_from_parameters(graph_)[zero.from];
  return cause;
}

bool Zeros::depends_on(NodeId node, ParameterId id) {
  const auto [known, is_new] = parameters_behind_.try_emplace(node);
  if (is_new) {
    const std::vector<bool> behind = graph_.ancestors({node}, false);
    for (NodeId each = 0; each <= node; ++each) {
      for (const ValueEdge& edge : behind[each] ? graph_.inputs(each) : std::span<const ValueEdge>())
        known->second.insert(edge.parameter);
    }
  }
  return known->second.contains(id);
}

bool Zeros::is_zero(NodeId node) const { return node != kNone && (classes_.of_result(node) & Operand::kZero) != 0; }

bool Zeros::zeroes_its_term(NodeId node) const {
  const NodeId call = graph_.node_at(backward_.begin);
  if (call != kNone &&
      std::ranges::all_of(graph_.inputs(call), [&](const ValueEdge& loss) { return is_zero(loss.from); }))
    return true;
  if (!is_zero(node)) return false;
  std::set<NodeId> zeros = {node};
  for (NodeId later = node + 1; later < graph_.nodes().size(); ++later) {
    const auto is_from_zeros = [&](const ValueEdge& edge) { return zeros.contains(edge.from); };
    const ValueNode& op = graph_.node(later);
    if (!live_[later] || op.kind == Kind::BackwardBegin || std::ranges::none_of(graph_.inputs(later), is_from_zeros))
      continue;
    if (is_zero(later) || classes_.hands_on(later)) {
      zeros.insert(later);
    } else if (!adds_two_terms(later)) {
      return false;
    }
  }
  return true;
}

// As against the difference from a target, which leaves an error that the parameters should learn from.
bool Zeros::adds_two_terms(NodeId node) const {
  return ops::has(graph_.node(node).name, ops::Adds) && !ops::has(graph_.node(node).name, ops::Subtracts);
}

bool Zeros::blocks_gradient(NodeId node) const {
  const ValueNode& op = graph_.node(node);
  const bool multiplies_by_zero =
      whole_factor(node) != nullptr || (ops::has(op.name, ops::Multiplies) && zero_factor(node) != nullptr);
  return op.tracks_gradient && (numerics::flatness(op.name) || multiplies_by_zero);
}

// A parameter before any other, since that is where a zero can be changed.
const ValueEdge* Zeros::zero_factor(NodeId node) const {
  const ValueEdge* found = nullptr;
  const std::span<const ValueEdge> inputs = graph_.inputs(node);
  const bool has_bias = ops::has(graph_.node(node).name, ops::AppliesWeights) && inputs.size() > 2;
  for (const ValueEdge& edge : has_bias ? inputs.first(2) : inputs) {
    const ValueEdge& source = classes_.source_of(edge);
    uint16_t classes = classes_.of_input(node, edge) | (edge.from != kNone ? classes_.of_result(edge.from) : 0);
    if (source.from != kNone && ops::has(graph_.node(edge.from).name, ops::OnlyReshapes))
      classes |= classes_.of_result(source.from);
    if (source.parameter != kNone && process_.parameters[source.parameter].history.moved.yes == 0)
      classes |= process_.parameters[source.parameter].values.first_classes;
    if ((classes & Operand::kZero) == 0) continue;
    if (found == nullptr || source.parameter != kNone) found = &edge;
  }
  return found;
}

// A whole number or a mask, whose values are not read, in a product that is zero.
const ValueEdge* Zeros::whole_factor(NodeId node) const {
  static const ValueEdge kPlainNumber;
  if (!ops::has(graph_.node(node).name, ops::Product) || !is_zero(node)) return nullptr;
  const auto whole = std::ranges::find_if_not(graph_.inputs(node), &ValueEdge::floating);
  return whole != graph_.inputs(node).end() ? &*whole : graph_.inputs(node).size() == 1 ? &kPlainNumber : nullptr;
}

// The earliest op on the way of this zero that also stops the gradient; kNone if there is none.
NodeId Zeros::first_zero(const ValueEdge& edge) const {
  const auto maker_of = [&](const ValueEdge& each) {
    return is_zero(each.from) ? each.from : classes_.source_of(each).from;
  };
  NodeId first = kNone;
  for (NodeId next = maker_of(edge); is_zero(next);) {
    const NodeId node = std::exchange(next, kNone);
    if (blocks_gradient(node)) first = node;
    for (const ValueEdge& input : graph_.inputs(node)) {
      if (input.requires_grad() && is_zero(maker_of(input))) next = maker_of(input);
    }
  }
  return first;
}

StackId Zeros::where_zeroed(ParameterId id) const {
  constexpr Ordinal kLongestSetUpSearched = 200'000;
  const Parameter& parameter = process_.parameters[id];
  StackId made = parameter.declared_at;
  process_.trace.visit(
      1, std::min(process_.backwards[0].begin, kLongestSetUpSearched), [&](Ordinal, const Event& event) {
        const bool writes_it = event.kind == Kind::Op && !event.inputs.empty() &&
                               event.inputs[0].id == parameter.tensor && event.inputs[0].has(Operand::kWritten);
        if (writes_it && ops::has(process_.trace.text(event.name), ops::Zeroes)) made = event.stack;
      });
  return process_.code.location(made) != 0 ? made : 0;
}

}  // namespace gradblame
