// A tensor that is used as a weight and gets gradients, although it is no parameter of anything, and nothing moves it.
#include <fmt/core.h>

#include <algorithm>

#include "analyzer/causes/members.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/names.h"
#include "analyzer/model/terms.h"
#include "analyzer/model/variables.h"
#include "analyzer/rules/optimizers/parts.h"
#include "analyzer/text/wording.h"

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
  if (ops::applies_weights(op)) {
    (place == 0 ? use.is_input : use.is_weight) = true;
  } else if (ops::multiplies_matrices(op) && read.size() > 1) {
    const ValueEdge& other = read[place + 1 == read.size() ? place - 1 : read.size() - 1];
    const bool is_weight = !is_trained(graph.process(), other) && (place > 0 || !other.requires_grad());
    (is_weight ? use.is_weight : use.is_input) = true;
  } else {
    use.is_weight = use.is_weight || op == "embedding";
    use.is_factor = use.is_factor || is_one_of(op, {"mul", "div", "exp", "sigmoid"});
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
    if (node.ordinal < first_backward && runs_once && (use.maker == kNone || is_same_line(use.maker))) {
      same_values.insert(use.copy = id);
    } else if (ops::only_reshapes(node.name)) {
      same_values.insert(id);
    } else {
      note_read(graph, id, static_cast<size_t>(edge - read.begin()), use);
    }
  }
  return use;
}

bool is_member_of_model(const Process& process, StackId made) {
  const Call call = process.code.call(process.code.location(made));
  if (!is_constructor(call)) return false;
  return call.module != 0 || std::ranges::any_of(process.modules, [&](const auto& module) {
           return !module.second.type.empty() && call.function.starts_with(module.second.type);
         });
}

std::optional<Finding> explain_leaf(const ValueGraph& graph, TensorId tensor, const LooseLeaf& leaf) {
  const Process& process = graph.process();
  const LeafUse use = use_of(graph, tensor, process.backwards[leaf.first_gradient].begin);
  const NodeId origin = use.copy != kNone ? use.copy : use.maker;
  const StackId made = origin != kNone ? graph.node(origin).stack : 0;
  const bool is_member = is_member_of_model(process, made);
  const bool asks_about_inputs = !std::ranges::all_of(process.backwards, &Backward::accumulates);
  const bool is_scale = use.is_factor && use.maker != kNone && ops::fills_with_constant(graph.node(use.maker).name);
  if (use.is_input || !(use.is_weight || (!asks_about_inputs && (is_member || is_scale)))) return std::nullopt;
  // Where nothing steps, the program may only want the gradients, unless it has no way to get at them.
  if (process.steps.empty() && (use.copy == kNone || !use.is_weight)) return std::nullopt;

  const bool is_loaded =
      process.code.native() != nullptr && !is_member && use.copy == kNone;  // With a whole module, maybe.
  const std::string name = loose_name(process, made), variable = assigned_variable(process.code, made);
  Finding finding{.kind = FindingKind::OptimizerMismatch,
                  .severity = Severity::Warning,
                  .message = fmt::format("{} got gradients in {} that nothing applied",
                                         variable.empty() || is_loaded ? "a weight" : variable,
                                         counted(leaf.gradients, "backward")),
                  .context = "Nothing is raised; it keeps its first values.",
                  .parameters = {name},
                  .cause = {CauseKind::NotInOptimizer, "", process.site(made)},
                  .focus = {.backward = leaf.first_gradient}};
  if (use.copy != kNone) {
    finding.cause.label = fmt::format(
        "The program keeps the result of `{}`, which is no leaf. The gradients go to "
        "the tensor that it was computed from",
        graph.node(use.copy).name);
    finding.fixes = {python_or_cpp(process,
                                   is_member ? "put nn.Parameter around the whole expression"
                                             : "call requires_grad_() last, on the finished tensor",
                                   is_member ? "give the finished tensor to register_parameter"
                                             : "call requires_grad_() last, on the finished tensor")};
  } else if (is_member) {
    finding.cause.label = "It is created here and never registered, so parameters() does not list it";
    finding.fixes = {
        process.code.native() != nullptr
            ? fmt::format("register it: {0} = register_parameter(\"{0}\", ...)", variable.empty() ? "weight" : variable)
            : "make it an nn.Parameter"};
  } else {
    const Optimizer& optimizer = process.optimizers.at(process.steps[0].optimizer);
    finding.cause = {CauseKind::NotInOptimizer,
                     fmt::format("This {} is not given it, nor is any other", optimizer.type),
                     process.site(optimizer.built_at)};
    finding.story = {{Role::Made, "It is created here", process.site(made)}};
    finding.fixes = {"add it to the optimizer's parameters"};
  }
  finding.fixes.emplace_back("if it is not meant to learn, do not let it require grad");
  return finding;
}

}  // namespace

RuleResult find_loose_leaves(const Job& job) {
  RuleResult result;
  constexpr size_t kMostLeaves = 32;
  const Process& process = *job.processes[0];
  if (!process.unobserved.empty()) return result;
  std::optional<ValueGraph> graph;
  size_t examined = 0;
  for (const auto& [tensor, leaf] : process.loose_leaves) {
    if (leaf.updated || leaf.gradients < kFewestGradients || process.meaning(tensor) != nullptr) continue;
    if (!result.is_within(++examined, kMostLeaves, "tensors that get gradients and are no parameters,")) break;
    if (!graph || graph->node_at(process.backwards[leaf.second_gradient].begin) == kNone)
      graph = ValueGraph::leading_to(process, leaf.second_gradient);
    const std::optional<Finding> finding = explain_leaf(*graph, tensor, leaf);
    if (!finding) continue;
    for (const auto& rank : job.processes) result.add(*rank, *finding, {.stop_by_step = kAnyStep, .same_line = true});
  }
  return result;
}

}  // namespace gradblame
