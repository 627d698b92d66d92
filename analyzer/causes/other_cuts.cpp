#include "analyzer/causes/other_cuts.h"

#include <fmt/core.h>

#include <algorithm>

namespace gradblame {
namespace {

constexpr size_t kMostParallelCuts = 4;

bool is_removable(Barrier barrier) {
  return barrier != Barrier::None && barrier != Barrier::NoDerivative && barrier != Barrier::InsideFunction;
}

// All ops of a no_grad block are one cut, as are all that one line makes.
std::pair<trace::StringId, uint32_t> line_of_cut(const ValueGraph& graph, NodeId id) {
  const ValueNode& node = graph.node(id);
  const bool is_block = node.barrier == Barrier::GradOff && node.grad_off_at != 0;
  const Code& code = graph.process().code;
  const Call line = code.own_call(is_block ? node.grad_off_at : node.stack);
  return {line.file_id, line.line};
}

}  // namespace

std::string key_of(const Cause& cause) {
  const Frame* frame = cause.site.location();
  if (frame == nullptr) return cause.label;
  std::string key = fmt::format("{} {}:{}", name_of(cause.kind), frame->file, frame->line);
  // A library's helper freezes whatever it is given, so each call of it is a freeze of its own.
  for (const Frame* caller :
       cause.kind == CauseKind::RequiresGradOff ? cause.site.way_out() : std::vector<const Frame*>())
    key += fmt::format(" {}:{}", caller->file, caller->line);
  return key;
}

void tell_parallel_cuts(const Forward& forward, LostGradient& group) {
  const ValueGraph& graph = forward.graph();
  std::vector<bool> live(forward.end());
  const std::set<ParameterId> members(group.parameters.begin(), group.parameters.end());
  std::set<StackId> seen;
  std::set<std::string> lines{key_of(group.cut.cause)};
  for (NodeId id = forward.start(); id < forward.end(); ++id) {
    for (const ValueEdge& edge : graph.inputs(id)) {
      const bool is_theirs = edge.from != kNone ? live[edge.from] && edge.requires_grad()
                                                : members.contains(edge.parameter) && !edge.is_gradient();
      if (!is_theirs) continue;
      if (graph.carries(id, edge)) {
        live[id] = true;
      } else if (is_removable(graph.node(id).barrier) && forward.paths().cost(id) == 0 &&
                 lines.size() <= kMostParallelCuts && seen.insert(graph.node(id).stack).second) {
        const Cause other = describe_cut(graph, id).cause;
        if (lines.insert(key_of(other)).second)
          group.cut.story.push_back({Role::ParallelCut, "Another path of theirs is cut here", other.site});
      }
    }
  }
}

ParameterList regained_without(const Forward& forward, const LostGradient& group, const ParameterList& lost) {
  const ValueGraph& graph = forward.graph();
  const NodeId blamed = graph.node_at(group.blamed_op);
  const Barrier barrier = graph.node(blamed).barrier;
  if (barrier != Barrier::Detach && barrier != Barrier::Data && barrier != Barrier::GradOff) return {};
  const auto line = line_of_cut(graph, blamed);
  const auto passes = [&](NodeId id, const ValueEdge& edge) {
    const Barrier own = graph.node(id).barrier;
    const bool is_this_cut = own == barrier && line_of_cut(graph, id) == line;
    return edge.floating() && !edge.is_gradient() && (own == Barrier::None || is_this_cut || graph.carries(id, edge));
  };
  std::vector<bool> open(forward.end());
  open.back() = true;
  std::set<ParameterId> reached;
  for (NodeId id = forward.end(); id-- > 0;) {
    for (const ValueEdge& edge : open[id] ? graph.inputs(id) : std::span<const ValueEdge>()) {
      if (!passes(id, edge)) continue;
      if (edge.from != kNone) open[edge.from] = true;
      if (edge.parameter != kNone && edge.requires_grad()) reached.insert(edge.parameter);
    }
  }
  ParameterList regained;
  std::copy_if(lost.begin(), lost.end(), std::back_inserter(regained),
               [&](ParameterId id) { return reached.contains(id); });
  return regained;
}

}  // namespace gradblame
