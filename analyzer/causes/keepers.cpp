#include "analyzer/causes/keepers.h"

#include <algorithm>
#include <set>

#include "analyzer/control/control_flow.h"
#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using syntax::Makeup;

// Whether one of the variables goes into the value as it is, with no op in between.
bool passes_on_any(const Makeup& value, const std::set<std::string>& variables) {
  if (value.form == Makeup::Form::Variable) return variables.contains(value.name);
  const bool only_collects = value.form == Makeup::Form::Collection || value.form == Makeup::Form::Choice ||
                             (value.form == Makeup::Form::Call && is_one_of(value.name, api::kCollecting));
  return only_collects &&
         std::ranges::any_of(value.parts, [&](const Makeup& part) { return passes_on_any(part, variables); });
}

bool stores_its_value(const Statement& statement) {
  return std::ranges::any_of(statement.places, &Makeup::is_part) || statement.value.call(api::kCollecting) != nullptr;
}

}  // namespace

std::optional<Site> find_chain(const ValueGraph& graph, Ordinal step_start) {
  constexpr size_t kMostTried = 32;
  std::vector<NodeId> losses;
  for (NodeId id = 0; id < graph.nodes().size(); ++id) {
    if (graph.node(id).kind == Kind::BackwardBegin) losses.push_back(id);
  }
  const std::vector<bool> live = graph.ancestors(losses, true);
  const NodeId first = graph.first_node_from(step_start);
  std::vector<bool> carried(live.size());
  size_t tried = 0;
  for (NodeId id = first; id < graph.nodes().size() && tried < kMostTried; ++id) {
    carried[id] = !live[id] && std::ranges::any_of(graph.inputs(id), [&](const ValueEdge& edge) {
      return edge.from != kNone && !live[edge.from] && graph.carries(id, edge) &&
             (edge.from < first || carried[edge.from]);
    });
    // DDP's broadcast of buffers lies on the way too.
    const ValueNode& node = graph.node(id);
    if (!carried[id] || !node.tracks_gradient || node.barrier != Barrier::None ||
        graph.process().code.is_inside(node.stack, FrameRole::Parallel))
      continue;
    ++tried;
    const std::vector<bool> earlier = graph.ancestors({id}, true);
    for (NodeId source = 0; source < first; ++source) {
      if (earlier[source] && graph.node(source).stack == node.stack) return graph.process().site(node.stack);
    }
  }
  return std::nullopt;
}

Site find_store(const Process& process, StackId made) {
  const Call call = process.code.own_call(made);
  const std::vector<const Statement*> statements = ControlFlow(process.code, call).statements_from(call.line);
  std::set<std::string> variables;
  for (const Statement* statement : statements) {
    const bool has_it = statement == statements[0] || passes_on_any(statement->makeup, variables);
    if (has_it && stores_its_value(*statement)) return process.site_at_line(call.stack, statement->first);
    for (size_t index = 0; statement == statements[0] && index < statement->targets.size(); ++index)
      variables.insert(statement->targets[index].variable);
  }
  return process.site(made);
}

}  // namespace gradblame
