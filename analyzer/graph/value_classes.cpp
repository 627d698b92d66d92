#include "analyzer/graph/value_classes.h"

namespace gradblame {
namespace {

// Where a trace does not say how late a device's readings came.
constexpr size_t kBackwardsOfDelay = 4;
constexpr Ordinal kLongestDelay = 2'000'000;

bool is_aliasing(const Event& op) {
  return !op.inputs.empty() && !op.outputs.empty() && std::ranges::all_of(op.outputs, [&](const Operand& output) {
    return output.has(Operand::kAlias) || output.id == op.inputs[0].id;
  });
}

}  // namespace

ValueClasses::ValueClasses(const ValueGraph& graph) : graph_(graph) {
  if (graph.nodes().empty()) return;
  const Process& process = graph.process();
  const Ordinal first = graph.nodes().front().ordinal, last = graph.nodes().back().ordinal;
  // The ops after a backward are told with the next.
  const size_t next = static_cast<uint32_t>(process.backward_before(last) + 1), later = next + kBackwardsOfDelay;
  const Ordinal told = next < process.backwards.size() ? process.backwards[next].values_told_by : 0;
  const Ordinal soon = std::min(later < process.backwards.size() ? process.backwards[later].begin : process.trace.end(),
                                last + kLongestDelay);
  const Ordinal end = told != 0 ? std::max(told, soon) : process.trace.end();
  process.trace.visit(first, end, [&](Ordinal ordinal, const Event& event) {
    if (event.kind == Kind::OpValues && event.value < ordinal) unusual_.emplace(ordinal - event.value, event);
    if (event.kind == Kind::Op && ordinal <= last && is_aliasing(event)) aliasing_.insert(ordinal);
  });
}

uint16_t ValueClasses::of_result(NodeId node) const {
  uint16_t classes = 0;
  if (const auto found = unusual_.find(graph_.node(node).ordinal); found != unusual_.end()) {
    for (const Operand& output : found->second.outputs) classes |= output.flags;
  }
  return classes;
}

uint16_t ValueClasses::of_input(NodeId node, const ValueEdge& edge) const {
  const auto found = unusual_.find(graph_.node(node).ordinal);
  if (found == unusual_.end()) return 0;
  const auto input = std::ranges::find_if(found->second.inputs, [&](const Operand& each) {
    return each.id == edge.tensor && each.has(Operand::kGradient) == edge.is_gradient();
  });
  return input != found->second.inputs.end() ? input->flags : 0;
}

bool ValueClasses::is_unread(NodeId node) const {
  return (graph_.node(node).flags & flag::kUnreadResult) != 0 || (of_result(node) & Operand::kUnread) != 0;
}

bool ValueClasses::are_inputs_unread(NodeId node) const { return (graph_.node(node).flags & flag::kUnreadInputs) != 0; }

bool ValueClasses::hands_on(NodeId node) const {
  return graph_.node(node).kind != Kind::Op || graph_.node(node).is_compiled() ||
         aliasing_.contains(graph_.node(node).ordinal);
}

const ValueEdge& ValueClasses::source_of(const ValueEdge& edge) const {
  const ValueEdge* source = &edge;
  while (source->from != kNone && aliasing_.contains(graph_.node(source->from).ordinal) &&
         !graph_.inputs(source->from).empty())
    source = graph_.inputs(source->from).data();
  return *source;
}

ParameterId ValueClasses::parameter_written_by(NodeId node) const {
  for (const ValueEdge& edge : graph_.inputs(node)) {
    if (edge.written()) return source_of(edge).is_gradient() ? kNone : source_of(edge).parameter;
  }
  return kNone;
}

}  // namespace gradblame
