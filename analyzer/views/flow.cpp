#include "analyzer/views/flow.h"

#include <algorithm>
#include <tuple>

#include "analyzer/graph/value_graph.h"
#include "analyzer/model/names.h"

namespace gradblame {
namespace {

// Deeper modules are drawn as if the last of these had called them.
constexpr size_t kDeepestNesting = 12;

bool reads(const ValueEdge& edge) { return edge.parameter != kNone && !edge.is_gradient(); }

// Chooses the ops that a picture shows.
class Selection {
 public:
  Selection(const ValueGraph& graph, Round round, const Flow::Request& request)
      : graph_(graph), cause(graph.node_at(request.cause)), victim(graph.node_at(request.victim)) {
    const auto& backwards = graph.process().backwards;
    std::vector<NodeId> losses, ends = graph.losses(backwards[request.backward]);
    for (size_t index = round.first; index <= round.last; ++index) {
      for (const NodeId loss : graph.losses(backwards[index])) losses.push_back(loss);
    }
    // What an overwriting op was computed from is beside the point.
    if (const NodeId end = request.victim != 0 ? victim : cause; end != kNone) ends.push_back(end);
    live = graph.ancestors(losses, true);
    in_focus = graph.ancestors(ends, false);
    ends.insert(ends.end(), losses.begin(), losses.end());
    shown = graph.ancestors(ends, false);
    const NodeId first = graph.first_node_from(graph.forward_start(round.first));
    std::fill_n(shown.begin(), std::min({first, cause, victim}), false);
    if (!request.every_op) drop_what_no_parameter_feeds();
    add_dead_ends(first, graph.first_node_from(backwards[round.last].begin), request);
    for (const NodeId end : ends) shown[end] = true;
    if (cause != kNone) only_named = shown[cause] ? kNone : cause;
    if (cause != kNone) shown[cause] = true;
  }

 private:
  void drop_what_no_parameter_feeds() {
    for (NodeId id = 0; id < shown.size(); ++id) {
      const auto inputs = graph_.inputs(id);
      shown[id] = shown[id] && std::any_of(inputs.begin(), inputs.end(), [&](const ValueEdge& edge) {
                    return reads(edge) || (edge.from != kNone && shown[edge.from]) || edge.requires_grad();
                  });
    }
  }

  // What came of parameters that feed no loss.
  void add_dead_ends(NodeId first, NodeId end, const Flow::Request& request) {
    std::set<ParameterId> feeding;
    for (NodeId id = 0; id < shown.size(); ++id) {
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (shown[id] && reads(edge)) feeding.insert(edge.parameter);
      }
    }
    std::vector<bool> added(shown.size());
    for (NodeId id = first; id < end; ++id) {
      const ValueNode& node = graph_.node(id);
      if (shown[id] || node.kind == Kind::BackwardBegin || (node.flags & flag::kInBackward) != 0) continue;
      for (const ValueEdge& edge : graph_.inputs(id)) {
        const bool starts = reads(edge) && node.tracks_gradient && !edge.written() &&
                            (request.every_op || !feeding.contains(edge.parameter)) &&
                            (request.every_op || request.harmed.empty() || request.harmed.contains(edge.parameter));
        const bool follows = edge.from != kNone && (added[edge.from] || (request.every_op && shown[edge.from]));
        if (starts || follows) added[id] = shown[id] = in_focus[id] = true;
      }
    }
  }

  const ValueGraph& graph_;

 public:
  NodeId cause, victim;
  NodeId only_named = kNone;  // A cause outside the flow, such as an optimizer's step.
  std::vector<bool> shown, live, in_focus;
};

ValueGraph graph_for(const Flow& flow, const Flow::Request& request) {
  const Ordinal earliest = request.victim != 0 && request.cause != 0 ? std::min(request.victim, request.cause)
                                                                     : std::max(request.victim, request.cause);
  const EventSpan stretch = span_of(flow.process, flow.round, earliest);
  return {flow.process, stretch.first, stretch.last};
}

class Builder {
 public:
  Builder(Flow& flow, const Flow::Request& request)
      : flow_(flow),
        process_(flow.process),
        request_(request),
        graph_(graph_for(flow, request)),
        selection_(graph_, flow.round, request) {}

  void build() {
    std::vector<PartId> part_of(graph_.nodes().size());
    for (NodeId id = 0; id < part_of.size(); ++id) {
      if (!selection_.shown[id]) continue;
      part_of[id] = add_op(id);
      for (const ValueEdge& edge : graph_.inputs(id)) add_edge(id, edge, part_of);
    }
    add_unread();
    for (auto id = static_cast<PartId>(flow_.parts.size()); --id > 0;) add_to_parent(flow_.parts[id]);
  }

 private:
  using Calls = std::vector<std::pair<ModuleId, StackId>>;

  struct Nesting {
    Calls calls{};  // Outermost first. A wrapper's call stands for that of the module inside it.
    StackId site = 0;
    bool in_wrapper = false;
  };

  void enter(Nesting& nesting, const Call& frame) const {
    const auto is_same = [&](const auto& call) { return call.first == frame.module; };
    if (frame.module != 0 && unwrapped(process_, frame.module) != frame.module) {
      nesting.in_wrapper = true;
    } else if (frame.module != 0 && std::ranges::none_of(nesting.calls, is_same)) {
      if (nesting.calls.size() == kDeepestNesting) nesting.calls.pop_back();
      nesting.calls.emplace_back(frame.module, nesting.site);
      nesting.in_wrapper = false;
    }
    if (!nesting.in_wrapper) nesting.site = frame.stack;
  }

  const Calls& calls_in(StackId stack) {
    std::vector<StackId> unknown;
    for (; !nestings_.contains(stack); stack = process_.code.caller(stack)) unknown.push_back(stack);
    for (; !unknown.empty(); unknown.pop_back()) {
      Nesting& nesting = nestings_[unknown.back()] = nestings_.at(stack);
      stack = unknown.back();
      enter(nesting, process_.code.call(stack));
    }
    return nestings_.at(stack).calls;
  }

  // Native stacks name no modules, but the parameter that an op reads does.
  Calls calls_by_parameter(NodeId id) const {
    Calls calls;
    const auto inputs = graph_.inputs(id);
    const auto read = std::find_if(inputs.begin(), inputs.end(), reads);
    if (read == inputs.end()) return calls;
    const ModuleId owner = process_.parameters[read->parameter].module;
    const StackId stack = graph_.node(id).stack;
    if (owner != 0 && process_.code.call(stack).origin == Origin::Torch)
      calls.emplace_back(owner, process_.code.location(stack));
    return calls;
  }

  PartId child(PartId parent, ModuleId module, StackId stack, size_t backward, NodeId unique) {
    const auto [entry, is_new] =
        known_.try_emplace({parent, module, stack, backward, unique}, static_cast<PartId>(flow_.parts.size()));
    if (!is_new) return entry->second;
    flow_.parts[parent].children.push_back(entry->second);
    flow_.parts.push_back({.parent = parent, .module = module, .stack = stack, .backward = backward});
    return entry->second;
  }

  size_t next_backward(const ValueNode& node) const {
    const auto& backwards = process_.backwards;
    const auto next = std::partition_point(backwards.begin(), backwards.end(),
                                           [&](const Backward& each) { return each.begin < node.ordinal; });
    const auto index = static_cast<size_t>(next - backwards.begin());
    return node.kind == Kind::BackwardBegin ? index : std::max(index, std::max<size_t>(flow_.round.first, 1) - 1);
  }

  PartId add_op(NodeId id) {
    const ValueNode& node = graph_.node(id);
    const size_t backward = next_backward(node);
    const bool is_loss = node.kind == Kind::BackwardBegin && (node.flags & flag::kInBackward) == 0;
    const bool is_marked = is_loss || id == selection_.cause || id == selection_.victim;
    PartId scope = 0;
    if (!is_loss && id != selection_.only_named) {
      Calls calls = calls_in(node.stack);
      if (calls.empty() && !is_marked) calls = calls_by_parameter(id);
      for (const auto& [module, site] : calls) scope = child(scope, module, site, backward, kNone);
    }
    const PartId added = child(scope, 0, node.stack, backward, is_marked || request_.every_op ? id : kNone);
    Part& part = flow_.parts[added];
    if (std::find(part.ops.begin(), part.ops.end(), node.name) == part.ops.end()) part.ops.push_back(node.name);
    part.is_loss = is_loss;
    part.is_cause = id == selection_.cause;
    part.is_victim = id == selection_.victim;
    part.marks = is_marked ? 1 : 0;
    part.live = part.live || (selection_.live[id] && !is_loss);
    return added;
  }

  void add_edge(NodeId id, const ValueEdge& edge, const std::vector<PartId>& part_of) {
    Part& part = flow_.parts[part_of[id]];
    const bool live = selection_.live[id] && graph_.carries(id, edge);
    part.live = part.live || live;
    if (reads(edge) && id != selection_.only_named) {
      part.parameters.insert(edge.parameter);
      part.trainable = part.trainable || edge.requires_grad();
      part.live_parameters = part.live_parameters || live;
      if (request_.harmed.contains(edge.parameter) && (selection_.in_focus[id] || !live))
        part.harmed.insert(edge.parameter);
    }
    if (edge.from == kNone || !selection_.shown[edge.from] || part_of[edge.from] == part_of[id]) return;
    bool& link = flow_.links[{part_of[edge.from], part_of[id]}];
    link = link || live;
  }

  // They go into the innermost module that ran and holds them all.
  void add_unread() {
    std::set<ParameterId> unread = request_.harmed;
    for (const Part& part : flow_.parts) {
      for (const ParameterId id : part.parameters) unread.erase(id);
    }
    if (unread.empty()) return;
    PartId scope = 0;
    for (PartId id = 1; id < flow_.parts.size(); ++id) {
      const Part& part = flow_.parts[id];
      const auto is_held = [&](ParameterId each) { return process_.owns(part.module, each); };
      if (part.module != 0 && part.parent == scope && std::all_of(unread.begin(), unread.end(), is_held)) scope = id;
    }
    Part& part = flow_.parts[child(scope, 0, 0, request_.backward, kNone - 1)];
    part.is_unread = true;
    part.parameters = part.harmed = unread;
    part.marks = 1;
  }

  void add_to_parent(const Part& part) {
    Part& parent = flow_.parts[part.parent];
    parent.parameters.insert(part.parameters.begin(), part.parameters.end());
    parent.harmed.insert(part.harmed.begin(), part.harmed.end());
    parent.live = parent.live || part.live;
    parent.trainable = parent.trainable || part.trainable;
    parent.marks += part.marks;
    parent.has_inside = parent.has_inside || part.module != 0 || part.is_unread ||
                        process_.code.location(part.stack) != process_.code.location(parent.stack);
  }

  Flow& flow_;
  const Process& process_;
  const Flow::Request& request_;
  ValueGraph graph_;
  Selection selection_;
  std::map<StackId, Nesting> nestings_{{0, {}}};
  std::map<std::tuple<PartId, ModuleId, StackId, size_t, NodeId>, PartId> known_;
};

}  // namespace

Flow::Flow(const Process& source, const Request& request)
    : process(source), turns(source), round(round_around(turns, request.backward)) {
  Builder(*this, request).build();
}

}  // namespace gradblame
