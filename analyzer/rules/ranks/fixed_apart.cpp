#include "analyzer/rules/ranks/fixed_apart.h"

#include "analyzer/advice/faults/different_models.h"
#include "analyzer/graph/value_classes.h"

namespace gradblame {
namespace {

bool share_a_reducer(const Process& one, const Process& other) {
  return std::ranges::any_of(one.reducers, [&](const auto& own) {
    const Group& group = one.groups.at(own.second.group);
    return std::ranges::any_of(other.reducers, [&](const auto& theirs) {
      const Group& peer = other.groups.at(theirs.second.group);
      return group.key == peer.key && group.members == peer.members;
    });
  });
}

// A module that exchanges values by itself, as a layer of sharded experts does, may rightly hold others on each rank.
std::set<ModuleId> communicating_modules(const Process& process) {
  std::set<StackId> stacks;
  for (const Collective& call : process.collectives.representatives()) {
    if (call.purpose == 0 && !process.code.is_inside(call.stack, FrameRole::Parallel)) stacks.insert(call.stack);
  }
  std::set<ModuleId> modules;
  for (const StackId stack : stacks) {
    const std::vector<Call> calls = process.code.calls(stack);
    if (const auto inner = std::ranges::find_if(calls, &Call::module); inner != calls.end())
      modules.insert(inner->module);
  }
  return modules;
}

// Where the first values of the tensors that the first loss depends on came from.
class FirstValues {
 public:
  explicit FirstValues(const Process& process) : graph_(ValueGraph::leading_to(process, 0)) {
    const ValueClasses classes(graph_);
    const std::vector<bool> feeds_loss = graph_.ancestors(graph_.losses(process.backwards[0]), false);
    for (NodeId id = 0; id < feeds_loss.size(); ++id) {
      if (const ParameterId written = classes.parameter_written_by(id); written != kNone)
        last_writes_[process.parameters[written].tensor] = id;
      for (const ValueEdge& edge : graph_.inputs(id)) {
        if (edge.written()) last_writes_[edge.tensor] = id;
        if (feeds_loss[id] && is_in_forward(process.code, graph_.node(id))) read_.insert(edge.tensor);
      }
    }
  }

  // The op that drew them at random before any forward; 0 if the loss does not read them, or if they were loaded,
  // are constant or follow the data.
  StackId draw_of(TensorId tensor) const {
    std::set<NodeId> open;
    if (read_.contains(tensor)) open = {source_of(tensor)};
    while (!open.empty()) {
      const NodeId id = open.extract(std::prev(open.end())).value();
      if (id == kNone) continue;
      const ValueNode& node = graph_.node(id);
      if (is_in_forward(graph_.process().code, node)) break;
      if (node.has(ops::Draws)) return node.stack;
      for (const ValueEdge& edge : graph_.inputs(id)) {
        const NodeId source = edge.parameter != kNone ? source_of(edge.tensor) : edge.from;
        if (source < id && !(edge.written() && node.has(ops::CopiesInto))) open.insert(source);
      }
    }
    return 0;
  }

 private:
  NodeId source_of(TensorId tensor) const {
    const auto write = last_writes_.find(tensor);
    return write != last_writes_.end() ? write->second : graph_.maker_of(tensor);
  }

  ValueGraph graph_;
  std::unordered_map<TensorId, NodeId> last_writes_;
  std::set<TensorId> read_;
};

}  // namespace

RuleResult find_fixed_apart(const Job& job) {
  const Process& first = *job.processes[0];
  std::set<ParameterId> differing;
  FixedApart fault{.ranks = {first.rank}};
  for (const auto& other : std::span(job.processes).subspan(1)) {
    if (!share_a_reducer(first, *other)) continue;
    for (ParameterId id = 0; id < first.parameters.size(); ++id) {
      const Parameter& own = first.parameters[id];
      if (own.gradients > 0 || own.values.digest == 0 || own.replaced) continue;
      const std::optional<ParameterId> same = other->parameter_named(own.name);
      if (!same || other->parameters[*same].shape != own.shape) continue;
      if (const uint32_t digest = other->parameters[*same].values.digest; digest == 0 || digest == own.values.digest)
        continue;
      differing.insert(id);
      if (fault.ranks.back() != other->rank) fault.ranks.push_back(other->rank);
    }
  }
  if (differing.empty() || first.backwards.empty()) return {};
  const FirstValues values(first);
  const std::set<ModuleId> communicating = communicating_modules(first);
  for (const ParameterId id : differing) {
    const StackId drawn = values.draw_of(first.parameters[id].tensor);
    if (drawn == 0 || std::ranges::any_of(communicating, [&](ModuleId each) { return first.owns(each, id); })) continue;
    if (fault.tensors.empty()) fault.drawn_at = drawn;
    fault.tensors.push_back(id);
  }
  RuleResult result;
  if (!fault.tensors.empty()) result.add(first, describe(job, fault), {.stop_by_step = kAnyStep});
  return result;
}

}  // namespace gradblame
