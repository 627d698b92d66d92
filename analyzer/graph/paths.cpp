#include "analyzer/graph/paths.h"

#include <algorithm>
#include <cctype>

#include "analyzer/graph/reentry.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

// An op that has no derivative is usually meant to have none (an index, a mask), so other cuts are blamed first.
constexpr uint32_t kBarrierPenalty = 4, kExitPenalty = 5, kNoDerivativePenalty = 12;
constexpr uint32_t kMeantPenalty = 2, kTargetPenalty = 1, kGuessPenalty = 8;

// Stands for the way of a number from an exit to the op that takes it in again.
constexpr ValueEdge kThroughPython{.flags = Operand::kFloating};

// A loss's second argument is its target, which is seldom meant to learn.
bool is_target(const ValueGraph& graph, const Hop& hop) {
  const std::string_view op = graph.node(hop.node).name;
  return ops::has(op, ops::Loss) && hop.edge != &kThroughPython && hop.edge->tensor != graph.inputs(hop.node)[0].tensor;
}

bool reads_parameter(const ValueGraph& graph, NodeId id) {
  const auto read = graph.inputs(id);
  return std::any_of(read.begin(), read.end(), [](const ValueEdge& edge) { return edge.parameter != kNone; });
}

bool leaves_autograd(Barrier barrier) { return barrier == Barrier::Exit || barrier == Barrier::Collective; }

std::string module_station(const Process& process, ModuleId module) {
  std::string label = process.module_label(module);
  if (label.empty() || std::isdigit(static_cast<unsigned char>(label[0])) == 0) return label;
  // A bare "0" says nothing: name the container too.
  while (process.module(module).parent != 0) module = process.module(module).parent;
  return std::string(process.module(module).type) + "[" + label.insert(std::min(label.find('.'), label.size()), "]");
}

std::string barrier_station(const Process& process, const ValueNode& node) {
  if (node.barrier == Barrier::GradOff) return "no_grad";
  if (node.barrier == Barrier::Data) return node.has(ops::SharesMemory) ? std::string(node.name) : ".data";
  if (node.barrier == Barrier::Exit) return python_or_cpp(process, "Python", "item");
  return std::string(node.name);
}

// An index or a mask that an op returns beside its values, as max and topk do.
bool is_discrete_output(const ValueGraph& graph, const ValueEdge& edge) {
  return edge.from != kNone && !edge.floating() && graph.node(edge.from).tracks_gradient;
}

bool continues_region(const ValueGraph& graph, const Hop& hop) {
  const Barrier barrier = graph.node(hop.node).barrier;
  return (barrier == Barrier::GradOff || barrier == Barrier::InsideFunction) && hop.edge->from != kNone &&
         graph.node(hop.edge->from).barrier == barrier;
}

bool stops(const ValueGraph& graph, const Hop& hop) {
  const Barrier barrier = graph.node(hop.node).barrier;
  return barrier != Barrier::None && !graph.carries(hop.node, *hop.edge) && !continues_region(graph, hop) &&
         (barrier != Barrier::NoDerivative || hop.edge->floating());
}

// The op before took a value that required grad and gave one that does not; for a checkpoint, that is the call.
NodeId silent_loss(const ValueGraph& graph, const Hop& hop) {
  if (hop.edge->from == kNone || hop.edge->requires_grad()) return kNone;
  const ValueNode& maker = graph.node(hop.edge->from);
  if ((maker.flags & kInOpenFunction) == 0) return hop.edge->from;
  return graph.node(hop.node).function != maker.function && hop.edge->floating() ? maker.function : kNone;
}

std::string station_of(const ValueGraph& graph, NodeId id) {
  const Process& process = graph.process();
  const ValueNode& node = graph.node(id);
  if (node.kind == Kind::BackwardBegin) return "loss";
  for (const ValueEdge& edge : graph.inputs(id)) {
    if (edge.parameter == kNone) continue;
    const Parameter& parameter = process.parameters[edge.parameter];
    return parameter.module != 0 ? module_station(process, parameter.module) : process.spoken(parameter.name);
  }
  return {};
}

}  // namespace

Paths::Paths(const ValueGraph& graph, const std::vector<NodeId>& losses)
    : graph_(graph), costs_(graph.nodes().size(), kUnreachable), next_(costs_.size()), ahead_(costs_.size()) {
  for (const NodeId loss : losses) costs_[loss] = 0;
  Reentries reentries(graph);
  for (auto id = static_cast<NodeId>(costs_.size()); id-- > 0;) {
    if (graph.node(id).barrier == Barrier::Exit) {
      if (const Reentry back = reentries.after(id); back.node != kNone) {
        costs_[id] = costs_[back.node] + (back.is_guess ? kGuessPenalty : 0);
        next_[id] = {back.node, &kThroughPython};
      }
    }
    if (costs_[id] == kUnreachable) continue;
    reentries.add_candidate(id);
    look_ahead(id);
    for (const ValueEdge& edge : graph.inputs(id)) {
      const Hop hop{id, &edge};
      if (edge.from == kNone || cost(hop) > costs_[edge.from]) continue;
      costs_[edge.from] = cost(hop);
      next_[edge.from] = hop;
    }
  }
}

void Paths::look_ahead(NodeId id) {
  if (const Hop& next = next_[id]; next.node != kNone) {
    ahead_[id] = ahead_[next.node];
    if (!graph_.carries(next.node, *next.edge)) ahead_[id].before_stop = id;
  }
  const ValueNode& node = graph_.node(id);
  if (node.kind == Kind::Function && (node.flags & kInOpenFunction) == 0) ahead_[id].function = id;
}

Hop Paths::first_stop(const Hop& hop) const {
  if (!graph_.carries(hop.node, *hop.edge)) return hop;
  return ahead_[hop.node].before_stop != kNone ? next_[ahead_[hop.node].before_stop] : Hop{};
}

// A scale that is kept constant, or a straight-through estimator.
bool Paths::looks_meant(const Hop& hop) const {
  const std::string_view before = hop.edge->from != kNone ? graph_.node(hop.edge->from).name : "";
  const std::string_view after = next_[hop.node].node != kNone ? graph_.node(next_[hop.node].node).name : "";
  return ops::has(before, ops::Statistic) || graph_.node(hop.node).has(ops::Statistic) ||
         ops::has(after, ops::Statistic) ||
         (ops::has(before, ops::Subtracts) && ops::has(after, ops::Adds) && !ops::has(after, ops::Subtracts));
}

uint32_t Paths::penalty(const Hop& hop) const {
  const uint32_t edge = is_discrete_output(graph_, *hop.edge) ? kNoDerivativePenalty
                        : is_target(graph_, hop)              ? kTargetPenalty
                                                              : 0;
  if (!stops(graph_, hop)) return edge;
  const Barrier barrier = graph_.node(hop.node).barrier;
  if (barrier == Barrier::NoDerivative) return kNoDerivativePenalty;
  if (leaves_autograd(barrier))
    return edge + (hop.edge->requires_grad() ? kExitPenalty : kExitPenalty - kBarrierPenalty);
  return edge + kBarrierPenalty + (looks_meant(hop) ? kMeantPenalty : 0);
}

uint32_t Paths::cost(const Hop& hop) const {
  return costs_[hop.node] == kUnreachable ? kUnreachable : costs_[hop.node] + penalty(hop);
}

std::vector<Hop> Paths::from(Hop hop, size_t most) const {
  std::vector<Hop> path;
  for (; hop.node != kNone && path.size() < most; hop = next_[hop.node]) path.push_back(hop);
  return path;
}

std::vector<NodeId> Paths::barriers_on(const std::vector<Hop>& path) const {
  std::vector<NodeId> barriers;
  bool live = true, only_moved = false;  // Whether no weight has been applied since the last barrier.
  for (const Hop& hop : path) {
    const Barrier barrier = graph_.node(hop.node).barrier;
    if (is_discrete_output(graph_, *hop.edge)) {
      barriers.push_back(hop.edge->from);
      only_moved = false;
    } else if (const NodeId lost = live ? silent_loss(graph_, hop) : kNone; lost != kNone) {
      barriers.push_back(lost);
    } else if (stops(graph_, hop) && !(only_moved && barrier == Barrier::Detach)) {
      if (only_moved && leaves_autograd(barrier)) barriers.pop_back();
      barriers.push_back(hop.node);
      only_moved = barrier == Barrier::Detach || barrier == Barrier::Data || barrier == Barrier::GradOff;
    }
    if (barrier != Barrier::Detach && barrier != Barrier::Data && reads_parameter(graph_, hop.node)) only_moved = false;
    live = live && graph_.carries(hop.node, *hop.edge);
  }
  return barriers;
}

Trail trail_of(const ValueGraph& graph, const std::vector<Hop>& path, NodeId barrier) {
  constexpr size_t kMostPerSide = 3;
  std::vector<std::string> before, after;
  if (!path.empty() && path[0].node == barrier && path[0].edge->parameter != kNone) {
    before.push_back(graph.process().spoken(graph.process().parameters[path[0].edge->parameter].name));
  }
  for (const Hop& hop : path) {
    std::vector<std::string>& side = barrier != kNone && hop.node > barrier ? after : before;
    const std::string station =
        hop.node == barrier ? barrier_station(graph.process(), graph.node(barrier)) : station_of(graph, hop.node);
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
