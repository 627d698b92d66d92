// Tells which of the leaves that get gradients, and that nothing holds or moves, are used as weights.
#include <algorithm>

#include "analyzer/advice/faults/untrained_leaf.h"
#include "analyzer/causes/members.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/names.h"
#include "analyzer/rules/optimizers/parts.h"

namespace gradblame {
namespace {

constexpr uint64_t kFewestGradients = 2;  // One that is made anew for each backward is an input.

// How the program came by a leaf, and what it does with it. Inputs may require grad too: for a penalty, a saliency map
// or a differential equation.
struct LeafUse {
  NodeId maker = kNone, copy = kNone;  // `copy` is the last op on the same line that the program keeps in its place.
  bool is_weight = false, is_input = false, is_factor = false;
};

bool is_trained(const Process& process, const ValueEdge& edge) {
  const auto leaf = process.loose_leaves.find(edge.tensor);
  return edge.parameter != kNone || (leaf != process.loose_leaves.end() && leaf->second.updated);
}

void note_read(const ValueGraph& graph, NodeId id, size_t place, LeafUse& use) {
  const std::string_view op = graph.node(id).name;
  const auto read = graph.inputs(id);
  if (ops::has(op, ops::AppliesWeights)) {
    (place == 0 ? use.is_input : use.is_weight) = true;
  } else if (ops::has(op, ops::MultipliesMatrices) && read.size() > 1) {
    const ValueEdge& other = read[place + 1 == read.size() ? place - 1 : read.size() - 1];
    const bool is_weight = !is_trained(graph.process(), other) && (place > 0 || !other.requires_grad());
    (is_weight ? use.is_weight : use.is_input) = true;
  } else {
    use.is_weight = use.is_weight || ops::has(op, ops::Embeds);
    use.is_factor = use.is_factor || ops::has(op, ops::TakesFactor);
  }
}

LeafUse use_of(const ValueGraph& graph, TensorId leaf, Ordinal first_backward) {
  const Code& code = graph.process().code;
  LeafUse use{.maker = graph.maker_of(leaf)};
  std::set<NodeId> same_values;
  for (NodeId id = 0; id < graph.nodes().size(); ++id) {
    const ValueNode& node = graph.node(id);
    const auto read = graph.inputs(id);
    const auto edge = std::ranges::find_if(
        read, [&](const ValueEdge& each) { return each.tensor == leaf || same_values.contains(each.from); });
    if (edge == read.end() || !node.tracks_gradient || !edge->requires_grad()) continue;
    const auto is_same_line = [&](NodeId other) {
      return code.line_key(graph.node(other).stack) == code.line_key(node.stack);
    };
    const bool runs_once = std::ranges::count(graph.nodes(), node.stack, &ValueNode::stack) == 1;
    const bool is_set_up = node.ordinal < first_backward && runs_once;
    if (is_set_up && (use.maker == kNone || is_same_line(use.maker))) {
      same_values.insert(use.copy = id);
    } else if (ops::has(node.name, ops::OnlyReshapes)) {
      same_values.insert(id);
    } else {
      note_read(graph, id, static_cast<size_t>(edge - read.begin()), use);
    }
  }
  return use;
}

std::optional<UntrainedLeaf> explain_leaf(const ValueGraph& graph, TensorId tensor, const LooseLeaf& leaf) {
  const Process& process = graph.process();
  const LeafUse use = use_of(graph, tensor, process.backwards[leaf.first_gradient].begin);
  const NodeId origin = use.copy != kNone ? use.copy : use.maker;
  const StackId made = origin != kNone ? graph.node(origin).stack : 0;
  const bool is_member = builds_module(process, process.code.own_call(made));
  const bool asks_about_inputs = !std::ranges::all_of(process.backwards, &Backward::accumulates);
  const bool is_scale = use.is_factor && use.maker != kNone && ops::has(graph.node(use.maker).name, ops::MakesConstant);
  const bool is_meant_to_learn = use.is_weight || (!asks_about_inputs && (is_member || is_scale));
  if (use.is_input || !is_meant_to_learn) return std::nullopt;
  // Where nothing steps, the program may only want the gradients, unless it has no way to get at them.
  if (process.steps.empty() && (use.copy == kNone || !use.is_weight)) return std::nullopt;
  const auto is_made_there = [&](const auto& other) {
    const NodeId maker = graph.maker_of(other.first);
    return maker != kNone && process.code.location(graph.node(maker).stack) == process.code.location(made);
  };
  return UntrainedLeaf{leaf, made, is_member,
                       use.copy != kNone ? std::optional(graph.node(use.copy).name) : std::nullopt,
                       std::ranges::count_if(process.loose_leaves, is_made_there) == 1};
}

}  // namespace

RuleResult find_loose_leaves(const Job&, const Process& process) {
  RuleResult result;
  constexpr size_t kMostLeaves = 32;
  if (!process.unobserved.empty()) return result;
  std::optional<ValueGraph> graph;
  size_t examined = 0;
  for (const auto& [tensor, leaf] : process.loose_leaves) {
    if (leaf.updated || leaf.gradients < kFewestGradients || process.meaning(tensor) != nullptr) continue;
    if (!result.is_within(++examined, kMostLeaves, "tensors that get gradients and are no parameters,")) break;
    if (!graph || graph->node_at(process.backwards[leaf.second_gradient].begin) == kNone)
      graph = ValueGraph::leading_to(process, leaf.second_gradient);
    const std::optional<UntrainedLeaf> fault = explain_leaf(*graph, tensor, leaf);
    if (!fault) continue;
    result.add(process, describe(process, *fault), {.stop_by_step = kAnyStep, .same_line = true});
  }
  return result;
}

}  // namespace gradblame
