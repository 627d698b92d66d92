#include "analyzer/rules/ranks/replicas_apart.h"

#include "analyzer/advice/faults/different_models.h"
#include "analyzer/graph/value_classes.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

constexpr size_t kMostAveragedLists = 4096;

struct Replica {
  const Process* process;
  ParameterId id;

  uint32_t digest() const { return process->parameters[id].values.digest; }
};

// The groups over which whole gradients are averaged, each with its parameters.
std::set<std::pair<uint32_t, ParameterId>> averaged_in(const Process& process, RuleResult& result) {
  std::set<std::pair<uint32_t, ParameterId>> averaged;
  for (const auto& [number, reducer] : process.reducers) {
    for (const ParameterId id : reducer.parameters) averaged.emplace(reducer.group, id);
  }
  std::set<std::pair<uint32_t, ListId>> seen;
  for (const Collective& call : process.collectives.representatives()) {
    if (call.payload == 0 || !ops::has(process.trace.text(call.op), ops::AllReduces) ||
        !seen.emplace(call.group, call.payload).second)
      continue;
    if (!result.is_within(seen.size(), kMostAveragedLists, "equal first values, in sets of averaged parameters")) break;
    for (const ParameterId id : process.list(call.payload)) averaged.emplace(call.group, id);
  }
  return averaged;
}

// A write by the program, after DDP has copied rank 0's weights.
StackId late_write(const Replica& replica) {
  const Process& process = *replica.process;
  const uint32_t wrap = process.parameters[replica.id].wrap;
  if (wrap == kNone || process.wraps[wrap].kind != kDdp || process.backwards.empty()) return 0;
  const ValueGraph graph(process, process.wraps[wrap].ordinal, process.backwards[0].begin,
                         ValueGraph::Follows::History);
  const ValueClasses classes(graph);
  for (auto node = static_cast<NodeId>(graph.nodes().size()); node-- > 0;) {
    const StackId stack = graph.node(node).stack;
    if (classes.parameter_written_by(node) == replica.id && !process.code.is_inside(stack, FrameRole::Parallel))
      return stack;
  }
  return 0;
}

ReplicasApart why_apart(const Replica& first, const Replica& other) {
  using enum ReplicasApart::Reason;
  for (const Replica& replica : {first, other}) {
    if (const StackId write = late_write(replica); write != 0) return {WrittenAfterWrap, replica.process, write};
  }
  const Process& process = *first.process;
  for (const Wrap& wrap : process.wraps) {
    if (has_parameter(wrap.parameters, first.id))
      return {wrap.kind == kFsdp1 ? NotCopiedByFsdp1 : NotCopiedByWrapper, &process, wrap.stack};
  }
  const Parameter& parameter = process.parameters[first.id];
  const StackId root = process.module(process.root_of(parameter.module)).built_at;
  return {NoWrapper, &process, process.code.location(root) != 0 ? root : parameter.declared_at};
}

}  // namespace

RuleResult find_replicas_apart(const Job& job) {
  RuleResult result;
  std::map<std::tuple<std::string_view, uint64_t, std::string_view>, Replica> firsts;
  std::optional<ReplicasApart> fault;
  std::set<std::string_view> names;
  for (const auto& process : job.processes) {
    for (const auto& [number, id] : averaged_in(*process, result)) {
      const Group& group = process->groups.at(number);
      const Replica own{process.get(), id};
      if (own.digest() == 0) continue;
      const std::string& name = process->parameters[id].name;
      const Replica& first = firsts.try_emplace({group.key, group.members, name}, own).first->second;
      if (first.digest() == own.digest()) continue;
      if (!fault) fault = why_apart(first, own);
      if (names.insert(name).second) fault->parameters.push_back(name);
      for (const int rank : {first.process->rank, process->rank}) {
        if (fault->ranks.empty() || fault->ranks.back() < rank) fault->ranks.push_back(rank);
      }
    }
  }
  if (fault) result.add_about_parameters(*job.processes[0], describe(*fault));
  return result;
}

}  // namespace gradblame
