#include "analyzer/graph/loss_terms.h"

#include <algorithm>
#include <optional>

#include "analyzer/lore/algebra.h"

namespace gradblame {
namespace {

struct PlacedEdge {
  const ValueEdge* edge;
  size_t place;  // Among the op's operands.
  bool is_live;
};

// What lies between an op and the loss, on the worst of its ways there.
struct WayUp {
  bool is_linear = true;
  bool is_all = true;        // No other live term joins it.
  bool is_picked = false;    // Only one op reads it, and takes a part that may be any of its operands.
  bool is_written = false;   // The next op writes into it, so that a view of it is no choice among terms.
  bool is_compared = false;  // It goes into a loss function or a divisor, where no value is a term.
  int reductions = 0;        // Less one for each gathering, whose row has to be reduced again.

  void merge(const WayUp& other) {
    is_linear = is_linear && other.is_linear;
    is_all = is_all && other.is_all;
    is_compared = is_compared || other.is_compared;
    is_picked = false;
    is_written = is_written || other.is_written;
    reductions = std::max(reductions, other.reductions);
  }
};

// How a value stands to the reductions that make terms out of a batch. A trace has no shapes.
enum class Reduced : uint8_t { No, OnItsOwn, FromLiveTerm };

class JunctionFinder {
 public:
  JunctionFinder(const ValueGraph& graph, NodeId backward)
      : graph_(graph),
        live_(graph.ancestors({backward}, true)),
        computed_(computed_from_parameters(graph)),
        reduced_(backward + 1),
        ways_(backward + 1) {
    for (NodeId id = 0; id < backward; ++id) reduced_[id] = reduction_of(id);
    ways_[backward].emplace();
  }

  std::vector<Junction> find() {
    std::vector<Junction> found;
    for (auto id = static_cast<NodeId>(ways_.size()); id-- > 0;) {
      const std::optional<WayUp> way = ways_[id];
      if (!way) continue;
      const std::vector<PlacedEdge> operands = operands_of(id);
      if (is_junction(id, operands, *way)) found.push_back(junction_at(id, operands, *way));
      for (const PlacedEdge& operand : operands) {
        if (!operand.is_live || operand.edge->from == kNone) continue;
        const WayUp below = way_below(id, operands, operand, *way);
        std::optional<WayUp>& known = ways_[operand.edge->from];
        if (known)
          known->merge(below);
        else
          known = below;
      }
    }
    return found;
  }

 private:
  bool is_computed(const ValueEdge& edge) const { return edge.from != kNone && computed_[edge.from]; }
  bool varies(const ValueEdge& edge) const { return edge.requires_grad() || is_computed(edge); }
  bool is_learned(const ValueEdge& edge) const {
    return is_computed(edge) || (edge.parameter != kNone && varies(edge));
  }
  Reduced reduction_of(const ValueEdge& edge) const { return edge.from == kNone ? Reduced::No : reduced_[edge.from]; }
  bool reduces(NodeId id) const { return ops::reduces(graph_.node(id).name, graph_.inputs(id).size()); }

  // An operand has a second edge if its memory was written through another view.
  std::vector<PlacedEdge> operands_of(NodeId id) const {
    std::vector<PlacedEdge> operands;
    for (const ValueEdge& edge : graph_.inputs(id)) {
      const PlacedEdge* last = operands.empty() ? nullptr : &operands.back();
      const bool is_same = last != nullptr && last->edge->tensor == edge.tensor && last->edge->from != edge.from;
      operands.push_back({&edge, last == nullptr ? 0 : last->place + (is_same ? 0 : 1), graph_.carries(id, edge)});
    }
    return operands;
  }

  Reduced reduction_of(NodeId id) const {
    bool is_all_reduced = computed_[id], has_live_term = false;
    for (const ValueEdge& edge : graph_.inputs(id)) {
      if (!is_learned(edge)) continue;
      const Reduced operand = reduction_of(edge);
      is_all_reduced = is_all_reduced && operand != Reduced::No;
      has_live_term = has_live_term || operand == Reduced::FromLiveTerm;
    }
    if (!is_all_reduced && !(computed_[id] && reduces(id))) return Reduced::No;
    return live_[id] || has_live_term ? Reduced::FromLiveTerm : Reduced::OnItsOwn;
  }

  bool is_linear_in(NodeId id, const std::vector<PlacedEdge>& operands, const PlacedEdge& operand) const {
    const ValueNode& node = graph_.node(id);
    const auto bends_it = [&](const PlacedEdge& other) {
      return varies(*other.edge) && ops::are_factors(node.name, operand.place, other.place);
    };
    return node.kind == Kind::BackwardBegin ||
           (ops::is_linear_in(node.name, operand.place) && std::ranges::none_of(operands, bends_it));
  }

  WayUp way_below(NodeId id, const std::vector<PlacedEdge>& operands, const PlacedEdge& operand, WayUp way) const {
    const ValueNode& node = graph_.node(id);
    const auto is_other_term = [&](const PlacedEdge& other) { return other.is_live && other.place != operand.place; };
    way.is_linear = way.is_linear && is_linear_in(id, operands, operand);
    way.is_all = way.is_all && std::ranges::none_of(operands, is_other_term);
    way.is_picked = ops::picks(node.name) && !way.is_written;
    way.is_written = operand.edge->written();
    way.is_compared = way.is_compared || node.has(ops::Loss) || (node.has(ops::Quotient) && operand.place > 0);
    if (reduces(id)) ++way.reductions;
    if (ops::gathers(node.name) && !operand.edge->written()) way.reductions = std::max(way.reductions - 1, 0);
    return way;
  }

  bool is_among_terms(NodeId id, const WayUp& way) const {
    return !way.is_compared && way.reductions <= (ops::gathers(graph_.node(id).name) ? 1 : 0);
  }

  bool is_junction(NodeId id, const std::vector<PlacedEdge>& operands, const WayUp& way) const {
    const ValueNode& node = graph_.node(id);
    if (node.kind != Kind::Op || node.barrier != Barrier::None) return false;
    if (way.is_picked && ops::gathers(node.name)) return false;
    // A Python number is no operand.
    const bool joins =
        (!operands.empty() && operands.back().place > 0) || node.has(ops::Adds) || ops::gathers(node.name);
    return joins && (way.is_linear || is_among_terms(id, way));
  }

  // What a whole tensor held before it was overwritten enters nothing.
  bool is_overwritten(NodeId id, const ValueEdge& edge) const {
    const ValueNode& node = graph_.node(id);
    return edge.written() && node.has(ops::CopiesInto) && graph_.base_of(edge.tensor) == edge.tensor;
  }

  std::optional<TermEntry> entry_of(NodeId id, const std::vector<PlacedEdge>& operands, const PlacedEdge& constant,
                                    const WayUp& way) const {
    const ValueNode& node = graph_.node(id);
    const auto is_live_factor = [&](const PlacedEdge& other) {
      return other.is_live && ops::are_factors(node.name, constant.place, other.place);
    };
    const bool shapes_gradient = std::ranges::any_of(operands, is_live_factor);
    if (way.is_linear && !shapes_gradient) return TermEntry::Summand;

    const auto is_unreduced = [&](const PlacedEdge& other) {
      return other.is_live && is_learned(*other.edge) && reduction_of(*other.edge) == Reduced::No;
    };
    const bool are_peers = reduced_[constant.edge->from] == Reduced::OnItsOwn && is_among_terms(id, way) &&
                           std::ranges::none_of(operands, is_unreduced);
    const bool compares = node.has(ops::Subtracts) || node.has(ops::Quotient) || reduces(id);
    if (!are_peers || compares) return std::nullopt;
    if (!shapes_gradient || !ops::is_linear_in(node.name, constant.place)) return TermEntry::Peer;
    // A factor of one term among others weighs it against them.
    return way.is_all && std::ranges::count_if(operands, &PlacedEdge::is_live) == 1 ? std::optional(TermEntry::Factor)
                                                                                    : std::nullopt;
  }

  Junction junction_at(NodeId id, const std::vector<PlacedEdge>& operands, const WayUp& way) const {
    Junction junction{.node = id,
                      .is_linear = way.is_linear,
                      .is_elementwise = graph_.node(id).has(ops::Adds) && way.reductions > 0,
                      .is_whole = std::ranges::count_if(operands, &PlacedEdge::is_live) > 1};
    for (const PlacedEdge& operand : operands) {
      const ValueEdge& edge = *operand.edge;
      if (edge.requires_grad() || edge.from == kNone || !edge.floating() || is_overwritten(id, edge)) continue;
      const std::optional<TermEntry> entry = entry_of(id, operands, operand, way);
      if (entry) junction.constants.push_back({edge.from, *entry});
      if (entry && is_computed(edge)) junction.is_whole = false;
    }
    return junction;
  }

  const ValueGraph& graph_;
  std::vector<bool> live_, computed_;
  std::vector<Reduced> reduced_;
  std::vector<std::optional<WayUp>> ways_;  // Of the live ops.
};

}  // namespace

std::vector<bool> computed_from_parameters(const ValueGraph& graph) {
  std::vector<bool> computed(graph.nodes().size());
  for (NodeId id = 0; id < computed.size(); ++id) {
    computed[id] = std::ranges::any_of(graph.inputs(id), [&](const ValueEdge& edge) {
      return (edge.parameter != kNone && edge.requires_grad()) || (edge.from != kNone && computed[edge.from]);
    });
  }
  return computed;
}

std::vector<Junction> junctions_of(const ValueGraph& graph, NodeId backward) {
  return JunctionFinder(graph, backward).find();
}

}  // namespace gradblame
