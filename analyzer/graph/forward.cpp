#include "analyzer/graph/forward.h"

#include <algorithm>
#include <array>

namespace gradblame {
namespace {

bool is_set_up(const Code& code, StackId stack) {
  const auto is_inside = [&](FrameRole role) { return code.is_inside(stack, role); };
  return std::ranges::any_of(
             std::array{FrameRole::Initialization, FrameRole::DistributedUtility, FrameRole::TensorSubclass},
             is_inside) ||
         code.has_frame(stack, FrameRole::Copying) || code.call(stack).is(FrameRole::Conversion) ||
         is_in_constructor(code, stack);
}

}  // namespace

Forward::Forward(const Process& process, size_t backward)
    : graph_(ValueGraph::leading_to(process, backward)),
      paths_(graph_, graph_.losses(process.backwards[backward])),
      start_(graph_.first_node_from(graph_.forward_start(backward))),
      end_(graph_.first_node_from(process.backwards[backward].begin + 1)),
      reads_(process.parameters.size()) {
  const ParameterList& reached = process.list(process.backwards[backward].reached);
  const std::set<ParameterId> trained(reached.begin(), reached.end());
  for (NodeId id = 0; id < end_; ++id) {
    for (const ValueEdge& edge : graph_.inputs(id)) {
      if (edge.parameter == kNone || edge.is_gradient() || edge.written()) continue;
      reads_[edge.parameter].push_back({id, &edge});
      if (id < start_) continue;
      if (paths_.cost(id) != Paths::kUnreachable) first_useful_ = std::min(first_useful_, id);
      if (paths_.cost(id) != 0 && graph_.inputs(id).size() == 1 && trained.contains(edge.parameter))
        sweeps_.insert(graph_.node(id).stack);
    }
  }
  process.trace.visit_landmarks_of({Kind::Optimizer, Kind::Wrap}, [&](Ordinal ordinal, const Event&) {
    if (set_up_until_ == 0 && first_useful_ != kNone && ordinal < graph_.node(first_useful_).ordinal)
      set_up_until_ = ordinal;
  });
  std::erase_if(sweeps_, [&](StackId stack) { return is_in_forward(process.code, stack); });
  find_last_uses();
}

void Forward::find_last_uses() {
  last_use_.assign(end_, kNone);
  for (NodeId id = end_; id-- > 0;) {
    const ValueNode& node = graph_.node(id);
    const bool is_torchs_own = node.function != kNone &&
                               graph_.process().code.is_inside(graph_.node(node.function).stack, FrameRole::Parallel);
    if (last_use_[id] == kNone && !is_torchs_own) last_use_[id] = id;
    if (node.kind == Kind::Function && (node.flags & kInOpenFunction) != 0) last_use_[id] = kNone;
    if (last_use_[id] == kNone) continue;
    for (const ValueEdge& edge : graph_.inputs(id)) {
      if (edge.from == kNone) continue;
      const bool continues =
          graph_.carries(id, edge) || (node.barrier == graph_.node(edge.from).barrier && node.barrier != Barrier::None);
      if (continues && (last_use_[edge.from] == kNone || last_use_[id] > last_use_[edge.from]))
        last_use_[edge.from] = last_use_[id];
    }
  }
}

NodeId Forward::first_of_model() const {
  NodeId first = std::min(start_, end_ - 1);
  for (NodeId id = first; first_useful_ != kNone && id < first_useful_; ++id) {
    const auto read = graph_.inputs(id);
    const auto is_aside = [&](const ValueEdge& edge) { return edge.parameter != kNone && is_bookkeeping({id, &edge}); };
    if (std::any_of(read.begin(), read.end(), is_aside)) first = id + 1;
  }
  return first;
}

bool Forward::is_bookkeeping(const Hop& hop) const {
  const Code& code = graph_.process().code;
  const ValueNode& node = graph_.node(hop.node);
  if (sweeps_.contains(node.stack)) return true;
  if (reaches_loss(hop)) return false;
  if (node.barrier == Barrier::Data || node.barrier == Barrier::Detach || node.kind == Kind::Collective) return true;
  const bool is_evaluation = node.barrier == Barrier::GradOff && first_useful_ != kNone && hop.node < first_useful_;
  return is_evaluation || node.ordinal < set_up_until_ || is_set_up(code, node.stack) ||
         !(node.tracks_gradient || is_in_forward(code, node));
}

std::vector<Hop> Forward::reads(ParameterId parameter) const {
  std::vector<Hop> found;
  const std::vector<Hop>& all = reads_[parameter];
  std::copy_if(all.begin(), all.end(), std::back_inserter(found),
               [&](const Hop& hop) { return hop.node >= start_ && !is_bookkeeping(hop); });
  // A value that was computed once, long before, still counts if this loss uses it.
  if (found.empty() && graph_.process().parameters[parameter].gradients == 0) {
    std::copy_if(all.begin(), all.end(), std::back_inserter(found),
                 [&](const Hop& hop) { return hop.node < start_ && reaches_loss(hop); });
  }
  return found;
}

}  // namespace gradblame
