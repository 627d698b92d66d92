#include "analyzer/rules/ranks/replicas_apart.h"

#include <fmt/core.h>

#include "analyzer/graph/value_classes.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

constexpr size_t kFirstCallsRead = 4096;

struct Replica {
  const Process* process;
  ParameterId id;

  uint32_t digest() const { return process->parameters[id].values.digest; }
};

// The groups over which whole gradients are averaged, each with its parameters.
std::set<std::pair<uint32_t, ParameterId>> averaged_in(const Process& process) {
  std::set<std::pair<uint32_t, ParameterId>> averaged;
  for (const auto& [number, reducer] : process.reducers) {
    for (const ParameterId id : reducer.parameters) averaged.emplace(reducer.group, id);
  }
  std::set<std::pair<uint32_t, ListId>> seen;
  for (const Collective& call :
       std::span(process.collectives).first(std::min(process.collectives.size(), kFirstCallsRead))) {
    const std::string_view op = process.trace.text(call.op);
    if (call.payload == 0 || !(contains(op, "allreduce") || contains(op, "all_reduce")) ||
        !seen.emplace(call.group, call.payload).second)
      continue;
    for (const ParameterId id : process.list(call.payload)) averaged.emplace(call.group, id);
  }
  return averaged;
}

// A write by the program, after DDP has copied rank 0's weights.
StackId late_write(const Replica& replica) {
  const Process& process = *replica.process;
  const uint32_t wrap = process.parameters[replica.id].wrap;
  if (wrap == kNone || process.wraps[wrap].kind != "DDP" || process.backwards.empty()) return 0;
  const ValueGraph graph(process, process.wraps[wrap].ordinal, process.backwards[0].begin,
                         ValueGraph::Follows::History);
  const ValueClasses classes(graph);
  for (auto node = static_cast<NodeId>(graph.nodes().size()); node-- > 0;) {
    const StackId stack = graph.node(node).stack;
    if (classes.parameter_written_by(node) == replica.id && !process.code.is_inside(stack, "/nn/parallel/"))
      return stack;
  }
  return 0;
}

void explain(const Replica& first, const Replica& other, Finding& finding) {
  for (const Replica& replica : {first, other}) {
    if (const StackId write = late_write(replica); write != 0) {
      finding.cause = {CauseKind::ModelMismatch,
                       say(*replica.process, "Rank {0} writes them here, after {ddp} has made the ranks' weights equal",
                           {std::to_string(replica.process->rank)}),
                       replica.process->site(write)};
      finding.fixes = {say(*replica.process, "do this before {wrapping}, or in the same way on every rank")};
      return;
    }
  }
  const Process& process = *first.process;
  const Parameter& parameter = process.parameters[first.id];
  const auto wrap =
      std::ranges::find_if(process.wraps, [&](const Wrap& each) { return has_parameter(each.parameters, first.id); });
  finding.fixes = {say(process, "call {torch}manual_seed with the same seed on every rank before the model is built")};
  if (wrap != process.wraps.end()) {
    finding.cause = {CauseKind::ModelMismatch, "Each rank brings weights of its own here, and rank 0's are not copied",
                     process.site(wrap->stack)};
  } else {
    const StackId root = process.module(process.root_of(parameter.module)).built_at;
    finding.cause = {CauseKind::ModelMismatch, "Each rank makes weights of its own here, and rank 0's are not copied",
                     process.site(process.code.location(root) != 0 ? root : parameter.declared_at)};
  }
  finding.fixes.emplace_back(wrap != process.wraps.end() && wrap->kind == "FSDP1"
                                 ? "or pass sync_module_states=True"
                                 : "or broadcast rank 0's parameters before the first step");
}

}  // namespace

RuleResult find_replicas_apart(const Job& job) {
  RuleResult result;
  std::map<std::tuple<std::string_view, uint64_t, std::string_view>, Replica> firsts;
  std::optional<Finding> finding;
  std::set<std::string_view> names;
  for (const auto& process : job.processes) {
    for (const auto& [number, id] : averaged_in(*process)) {
      const Group& group = process->groups.at(number);
      const Replica own{process.get(), id};
      if (own.digest() == 0) continue;
      const std::string& name = process->parameters[id].name;
      const Replica& first = firsts.try_emplace({group.key, group.members, name}, own).first->second;
      if (first.digest() == own.digest()) continue;
      if (!finding) {
        finding = {.kind = FindingKind::RankDivergence,
                   .message = "had other values on some ranks before the first step",
                   .context = "Nothing is raised, and one averaged gradient is applied to different models.",
                   .only_changes_values = true};
        explain(first, own, *finding);
      }
      if (names.insert(name).second) finding->parameters.push_back(name);
      for (const int rank : {first.process->rank, process->rank}) {
        if (finding->ranks.empty() || finding->ranks.back() < rank) finding->ranks.push_back(rank);
      }
    }
  }
  if (!finding) return result;
  finding->cause.ranks = finding->ranks;
  result.add_about_parameters(*job.processes[0], std::move(*finding));
  return result;
}

}  // namespace gradblame
