#include "analyzer/causes/unread_values.h"

#include <set>

#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

ModuleId module_around(const ValueGraph& graph, std::span<const NodeId> nodes) {
  const Code& code = graph.process().code;
  const auto runs_in = [&](NodeId node, ModuleId module) {
    return std::ranges::count(code.calls(graph.node(node).stack), module, &Call::module) > 0;
  };
  for (const Call& call : code.calls(graph.node(nodes[0]).stack)) {
    if (call.module != 0 && std::ranges::all_of(nodes, [&](NodeId each) { return runs_in(each, call.module); }))
      return call.module;
  }
  return 0;
}

// The submodule of `around` that an op ran in; 0 if `around` ran it itself.
ModuleId part_of(const ValueGraph& graph, NodeId node, ModuleId around) {
  ModuleId inner = 0;
  for (const Call& call : graph.process().code.calls(graph.node(node).stack)) {
    if (call.module == around && around != 0) break;
    if (call.module != 0) inner = call.module;
  }
  return inner;
}

bool multiplies_gradient_by_bad_input(const NonFiniteOrigins& origins, NodeId node) {
  const std::span<const ValueEdge> inputs = origins.graph().inputs(node);
  const std::string_view op = origins.graph().node(node).name;
  return std::ranges::any_of(inputs, [&](const ValueEdge& edge) {
    const NonFiniteOrigin* origin = origins.of_result(edge.from);
    const auto is_other_factor = [&](const ValueEdge& other) {
      return other.tensor != edge.tensor && other.requires_grad();
    };
    if (origin == nullptr) return false;
    if (ops::has(op, ops::Multiplies) && std::ranges::any_of(inputs, is_other_factor)) return true;
    return edge.requires_grad() && (origin->classes & Operand::kNaN) != 0 && ops::has(op, ops::HasSlopeOfItsInput);
  });
}

bool any_op_reads(const ValueGraph& graph, const std::vector<bool>& nodes, ParameterId parameter) {
  for (NodeId node = 0; node < nodes.size(); ++node) {
    if (nodes[node] && std::ranges::count(graph.inputs(node), parameter, &ValueEdge::parameter) > 0) return true;
  }
  return false;
}

}  // namespace

UnreadStretch unread_stretch_before(const NonFiniteOrigins& origins, NodeId node) {
  const ValueGraph& graph = origins.graph();
  UnreadStretch stretch;
  std::vector<NodeId> suspects = {node};
  for (std::set<NodeId> open = {node}; !open.empty() && stretch.last_finite == kNone;) {
    const NodeId latest = open.extract(std::prev(open.end())).value();
    if (origins.classes().is_unread(latest)) {
      suspects.push_back(latest);
    } else if (origins.of_result(latest) == nullptr && !origins.classes().hands_on(latest) &&
               graph.node(latest).tracks_gradient) {
      stretch.last_finite = latest;
    }
    for (const ValueEdge& edge : graph.inputs(latest)) {
      if (edge.from != kNone && edge.floating()) open.insert(edge.from);
    }
  }
  const ModuleId around = module_around(graph, suspects);
  stretch.first = part_of(graph, suspects.back(), around);
  stretch.last = part_of(graph, node, around);
  if (stretch.first == 0 || stretch.last == 0) stretch.first = stretch.last = around;
  return stretch;
}

NodeId unread_op_on_hidden_values(const NonFiniteOrigins& origins, const Backward& backward, ParameterId parameter) {
  const ValueGraph& graph = origins.graph();
  const std::vector<bool> live = graph.ancestors(graph.losses(backward), true);
  for (auto node = static_cast<NodeId>(live.size()); node-- > 0;) {
    if (live[node] && origins.classes().are_inputs_unread(node) && multiplies_gradient_by_bad_input(origins, node) &&
        any_op_reads(graph, graph.ancestors({node}, true), parameter))
      return node;
  }
  return kNone;
}

}  // namespace gradblame
