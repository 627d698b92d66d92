#include "analyzer/causes/copies.h"

#include <algorithm>
#include <utility>

#include "analyzer/lore/ops.h"
#include "analyzer/model/learning.h"

namespace gradblame {
namespace {

struct Source {
  ParameterId parameter = kNone;
  CauseKind cause = CauseKind::NoGrad;  // How the values left the graph.
};

// Follows an operand back through the ops that keep its values.
Source source_of(const ValueGraph& graph, ValueEdge edge) {
  Source source;
  while (edge.parameter == kNone && edge.from != kNone && !graph.inputs(edge.from).empty()) {
    const ValueNode& node = graph.node(edge.from);
    if (node.has(ops::GivesData) || node.has(ops::Detaches)) {
      source.cause = node.has(ops::GivesData) ? CauseKind::Data : CauseKind::Detach;
    } else if (!node.has(ops::Clones) && !node.has(ops::Converts)) {
      break;
    }
    edge = graph.inputs(edge.from)[0];
  }
  source.parameter = edge.parameter;
  return source;
}

// Parameter.__deepcopy__ is Parameter(original.data.clone()).
Source deep_copy_source(const ValueGraph& graph, ParameterId copy) {
  const NodeId maker = graph.maker_of(graph.process().parameters[copy].tensor);
  const bool is_copy = maker != kNone && graph.process().code.has_frame(graph.node(maker).stack, FrameRole::Copying);
  return is_copy ? source_of(graph, {.from = maker}) : Source{};
}

std::map<ParameterId, Cut> cuts_in(const ValueGraph& graph) {
  const Process& process = graph.process();
  std::map<ParameterId, Cut> cuts;
  const auto add = [&](const Source& source, ParameterId copy, NodeId node) {
    if (source.parameter == kNone || copy == kNone || process.parameters[copy].gradients == 0) return;
    cuts.try_emplace(source.parameter, Cut{{source.cause, "They are copied here, and the copies get the gradients",
                                            process.site(graph.node(node).stack)},
                                           Remedy::TrainOriginal});
  };
  for (ParameterId id = 0; id < process.parameters.size(); ++id)
    add(deep_copy_source(graph, id), id, graph.maker_of(process.parameters[id].tensor));
  for (NodeId id = 0; id < graph.nodes().size(); ++id) {
    const auto read = graph.inputs(id);
    if (!graph.node(id).has(ops::CopiesInto) || read.empty()) continue;
    const auto from =
        std::find_if(read.begin(), read.end(), [&](const ValueEdge& edge) { return edge.tensor != read[0].tensor; });
    if (from != read.end()) add(source_of(graph, *from), source_of(graph, read[0]).parameter, id);
  }
  return cuts;
}

}  // namespace

ParameterId original_of(const ValueGraph& graph, ParameterId copy) { return deep_copy_source(graph, copy).parameter; }

const Cut* RepeatedCopies::cut_of(ParameterId original) {
  const Parameter& parameter = process_.parameters[original];
  const Answers& arrived = parameter.history.arrived;
  if (parameter.gradients > 0 && !arrived.has_stopped(kArrived.fewest)) return nullptr;
  const Ordinal from = parameter.gradients > 0 ? process_.backwards[arrived.final_no.first].begin : 0;
  ListId checked = 0;
  const auto step = std::find_if(process_.steps.begin(), process_.steps.end(), [&](const Step& each) {
    return each.ordinal > from && each.trainable != std::exchange(checked, each.trainable) &&
           has_parameter(process_.list(each.trainable), original);
  });
  if (step == process_.steps.end()) return nullptr;
  const auto next = std::partition_point(process_.backwards.begin(), process_.backwards.end(),
                                         [&](const Backward& each) { return each.begin < step->ordinal; });
  if (next == process_.backwards.end()) return nullptr;
  const auto [cuts, is_new] = cuts_after_step_.try_emplace(step->ordinal);
  if (is_new) cuts->second = cuts_in(ValueGraph(process_, step->ordinal, next->begin));
  const auto found = cuts->second.find(original);
  return found == cuts->second.end() ? nullptr : &found->second;
}

}  // namespace gradblame
