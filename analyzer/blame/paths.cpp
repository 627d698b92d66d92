#include "analyzer/blame/paths.h"

#include <algorithm>

namespace gradblame {
namespace {

// An op that has no derivative is usually meant to have none (an index, a mask), so other cuts are blamed first.
constexpr uint32_t kBarrierToll = 2, kNoDerivativeToll = 5;

// An index or a mask that an op returns beside its values, as max and topk do.
bool is_discrete_output(const ValueGraph& graph, const ValueEdge& edge) {
  return edge.from != kNone && !edge.floating() && graph.node(edge.from).tracks_gradient;
}

bool continues_region(const ValueGraph& graph, const Hop& hop) {
  const Barrier barrier = graph.node(hop.node).barrier;
  return (barrier == Barrier::GradOff || barrier == Barrier::InsideFunction) && hop.edge->from != kNone &&
         graph.node(hop.edge->from).barrier == barrier;
}

std::string station_of(const ValueGraph& graph, NodeId id) {
  const Process& process = graph.process();
  const ValueNode& node = graph.node(id);
  if (node.kind == Kind::BackwardBegin) return "loss";
  for (const ValueEdge& edge : graph.inputs(id)) {
    if (edge.parameter == kNone) continue;
    const Parameter& parameter = process.parameters[edge.parameter];
    return parameter.module != 0 ? process.module_label(parameter.module) : parameter.name;
  }
  return {};
}

}  // namespace

Paths::Paths(const ValueGraph& graph, const std::vector<NodeId>& losses)
    : graph_(graph), costs_(graph.nodes().size(), kUnreachable), next_(graph.nodes().size()) {
  for (const NodeId loss : losses) costs_[loss] = 0;
  for (auto id = static_cast<NodeId>(costs_.size()); id-- > 0;) {
    if (costs_[id] == kUnreachable) continue;
    for (const ValueEdge& edge : graph.inputs(id)) {
      const Hop hop{id, &edge};
      if (edge.from == kNone || cost(hop) > costs_[edge.from]) continue;
      costs_[edge.from] = cost(hop);
      next_[edge.from] = hop;
    }
  }
}

uint32_t Paths::toll(const Hop& hop) const {
  const uint32_t discrete = is_discrete_output(graph_, *hop.edge) ? kNoDerivativeToll : 0;
  const Barrier barrier = graph_.node(hop.node).barrier;
  if (barrier == Barrier::None || graph_.carries(hop.node, *hop.edge) || continues_region(graph_, hop)) return discrete;
  if (barrier == Barrier::NoDerivative) return hop.edge->floating() ? kNoDerivativeToll : discrete;
  return discrete + kBarrierToll;
}

uint32_t Paths::cost(const Hop& hop) const {
  return costs_[hop.node] == kUnreachable ? kUnreachable : costs_[hop.node] + toll(hop);
}

std::vector<Hop> Paths::from(Hop hop) const {
  std::vector<Hop> path;
  for (; hop.node != kNone; hop = next_[hop.node]) path.push_back(hop);
  return path;
}

std::vector<NodeId> Paths::barriers_on(const std::vector<Hop>& path) const {
  std::vector<NodeId> barriers;
  bool live = true;
  for (const Hop& hop : path) {
    const bool carries = graph_.carries(hop.node, *hop.edge);
    const Barrier barrier = graph_.node(hop.node).barrier;
    // The op before took a value that required grad and gave one that does not.
    const bool lost_before = live && hop.edge->from != kNone && !hop.edge->requires_grad() &&
                             (graph_.node(hop.edge->from).flags & kInOpenFunction) == 0;
    if (lost_before || is_discrete_output(graph_, *hop.edge)) {
      barriers.push_back(hop.edge->from);
    } else if (barrier != Barrier::None && !carries && toll(hop) > 0) {
      barriers.push_back(hop.node);
    }
    live = live && carries;
  }
  return barriers;
}

Trail trail_of(const ValueGraph& graph, const std::vector<Hop>& path, NodeId barrier) {
  constexpr size_t kMostPerSide = 3;
  std::vector<std::string> before, after;
  if (!path.empty() && path[0].node == barrier && path[0].edge->parameter != kNone) {
    before.push_back(graph.process().parameters[path[0].edge->parameter].name);
  }
  for (const Hop& hop : path) {
    std::vector<std::string>& side = barrier != kNone && hop.node > barrier ? after : before;
    const std::string station =
        hop.node == barrier ? std::string(graph.node(barrier).name) : station_of(graph, hop.node);
    if (!station.empty() && (side.empty() || side.back() != station)) side.push_back(station);
  }
  for (std::vector<std::string>* side : {&before, &after}) {
    if (side->size() <= kMostPerSide + 1) continue;
    side->erase(side->begin() + 2, side->end() - 2);
    (*side)[1] = "...";
  }
  Trail trail{.stations = before};
  if (barrier != kNone && !before.empty()) trail.cut_after = before.size() - 1;
  trail.stations.insert(trail.stations.end(), after.begin(), after.end());
  return trail;
}

}  // namespace gradblame
