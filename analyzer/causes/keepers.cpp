#include "analyzer/causes/keepers.h"

#include <algorithm>
#include <set>

#include "analyzer/control/control_flow.h"
#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using Names = std::set<std::string>;

// The variable itself, and not its .item() or .detach(), nor float() of it.
bool holds_any(const syntax::Expression& value, const Names& variables) {
  const auto converts = [&](const syntax::Invocation& call) { return is_one_of(call.function, api::kConverting); };
  const auto is_whole = [&](const syntax::Access& read) {
    return variables.contains(read.variable) &&
           (read.attributes.empty() ||
            (read.attributes.size() == 1 && is_one_of(read.attributes[0], api::kWithHistory)));
  };
  const auto unhooks = [](const syntax::Invocation& call) {
    return call.receiver.variable.empty() && is_one_of(call.function, api::kWithoutHistory);
  };
  return std::ranges::any_of(value.reads, is_whole) && std::ranges::none_of(value.calls, converts) &&
         std::ranges::none_of(value.calls, unhooks);
}

// One of the user's functions that ran in the step, with its variables that hold a graph.
struct Activation {
  Call call{};
  std::map<uint32_t, bool> last_op_tracks{};  // By statement.
  Names tracked{};
};

std::vector<Activation> activations_in(const ValueGraph& graph, NodeId first) {
  const Code& code = graph.process().code;
  std::map<std::pair<size_t, std::string>, Activation, std::greater<>> found;  // The deepest first.
  std::map<StackId, NodeId> last_at;
  for (NodeId id = first; id < graph.nodes().size(); ++id) last_at[graph.node(id).stack] = id;
  std::set<NodeId> in_order;
  for (const auto& [stack, id] : last_at) in_order.insert(id);
  for (const NodeId id : in_order) {
    const std::vector<Call> calls = code.own_calls(graph.node(id).stack);
    for (size_t depth = 0; depth < calls.size(); ++depth) {
      if (calls[depth].origin != Origin::User) continue;
      Activation& activation = found[{depth, std::string(calls[depth].file).append(calls[depth].function)}];
      activation.call = calls[depth];
      activation.last_op_tracks[ControlFlow(code, calls[depth]).statement_line(calls[depth].line)] =
          graph.node(id).tracks_gradient;
    }
  }
  std::vector<Activation> activations;
  Names returning;  // The functions that return a tensor with a graph.
  for (auto& [key, activation] : found) {
    const syntax::Outline& outline = code.outline(activation.call.file_id);
    if (outline.at(activation.call.line) == nullptr) continue;
    const size_t function = outline.at(activation.call.line)->function;
    for (const size_t index : outline.body_of(function)) {
      const Statement& statement = outline[index];
      const bool is_returned =
          !statement.value.calls.empty() && returning.contains(statement.value.calls.back().function);
      if (statement.type == Statement::Type::Assignment &&
          (activation.last_op_tracks[statement.first] || is_returned)) {
        for (const syntax::Access& target : statement.targets)
          activation.tracked.insert(target.attributes.empty() ? target.variable : "");
      }
      activation.tracked.erase("");
      if (statement.returns_value && function != Statement::kNone && holds_any(statement.value, activation.tracked))
        returning.insert(outline[function].name);
    }
    activations.push_back(std::move(activation));
  }
  return activations;
}

// Whether each step makes the list anew, or empties it.
bool is_renewed(const Code& code, const Call& call, const syntax::Access& list, StackId backward) {
  const ControlFlow flow(code, call);
  std::optional<Guard> step_loop;
  for (const Call& caller : code.own_calls(backward)) {
    const std::vector<Guard> loops =
        caller.function == call.function ? flow.loops_around(caller.line) : std::vector<Guard>();
    if (!loops.empty()) step_loop = loops[0];
  }
  const syntax::Outline& outline = code.outline(call.file_id);
  return std::ranges::any_of(outline.body_of(outline.at(call.line)->function), [&](size_t index) {
    const Statement& statement = outline[index];
    const syntax::Invocation* emptying = statement.value.call(api::kEmptying);
    const auto is_it = [&](const syntax::Access& access) {
      return access.last_name() == list.last_name() && !access.is_subscripted;
    };
    return (std::ranges::any_of(statement.targets, is_it) || (emptying != nullptr && is_it(emptying->receiver))) &&
           (!step_loop || flow.encloses(*step_loop, statement.first));
  });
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

std::vector<Site> find_appends(const ValueGraph& graph, Ordinal step_start, StackId backward) {
  const Process& process = graph.process();
  std::vector<Site> found;
  for (const Activation& activation : activations_in(graph, graph.first_node_from(step_start))) {
    const syntax::Outline& outline = process.code.outline(activation.call.file_id);
    for (const size_t index : outline.body_of(outline.at(activation.call.line)->function)) {
      const Statement& statement = outline[index];
      const syntax::Invocation* append = statement.value.call(api::kAppending);
      if (append == nullptr || append->arguments.empty() ||
          is_renewed(process.code, activation.call, append->receiver, backward))
        continue;
      const auto ran = activation.last_op_tracks.find(statement.first);
      const auto holds = [&](const syntax::Expression& value) { return holds_any(value, activation.tracked); };
      const syntax::Expression& added = append->arguments[0];
      if ((ran != activation.last_op_tracks.end() && ran->second) ||
          (added.entries.empty() ? holds(added) : std::ranges::any_of(added.entries, holds)))
        found.push_back(process.site_at_line(activation.call.stack, statement.first));
    }
  }
  return found;
}

Site find_store(const Process& process, StackId made) {
  const Call call = process.code.call(process.code.location(made));
  const std::vector<const Statement*> statements = ControlFlow(process.code, call).statements_from(call.line);
  Names variables;
  for (const Statement* statement : statements) {
    const bool has_it = statement == statements[0] || holds_any(statement->value, variables);
    const auto is_member = [](const syntax::Access& target) {
      return !target.attributes.empty() || target.is_subscripted;
    };
    const bool stores =
        std::ranges::any_of(statement->targets, is_member) || statement->value.call({api::kAppend}) != nullptr;
    const bool runs_op =
        statement != statements[0] && std::ranges::any_of(statement->value.calls, [](const syntax::Invocation& each) {
          return !is_one_of(each.function, {api::kAppend, api::kDetach});
        });
    if (has_it && stores && !runs_op) return process.site_at_line(call.stack, statement->first);
    for (size_t index = 0; statement == statements[0] && index < statement->targets.size(); ++index)
      variables.insert(statement->targets[index].variable);
  }
  return process.site(made);
}

}  // namespace gradblame
