#include "analyzer/causes/members.h"

#include <fmt/core.h>

#include <set>

#include "analyzer/lore/api.h"

namespace gradblame {
namespace {

std::string last_part(std::string_view path) { return std::string(path.substr(path.find_last_of("./") + 1)); }

// One frame of each of the user's functions that ran.
std::vector<Call> functions_that_ran(const ValueGraph& graph) {
  const Process& process = graph.process();
  std::set<StackId> stacks;
  for (const ValueNode& node : graph.nodes()) stacks.insert(node.stack);
  for (const auto& [number, optimizer] : process.optimizers) stacks.insert(optimizer.built_at);
  std::set<std::pair<trace::StringId, std::string_view>> seen;
  std::vector<Call> functions;
  for (const StackId stack : stacks) {
    for (const Call& call : process.code.own_calls(stack)) {
      if (seen.emplace(call.file_id, call.function).second) functions.push_back(call);
    }
  }
  return functions;
}

}  // namespace

Cause blame_member_assignment(const std::string& member, Site assignment) {
  return {CauseKind::ParameterReplaced,
          fmt::format("The member `{}` is assigned here, but what was registered under that name stays", member),
          std::move(assignment)};
}

std::optional<Cut> reassigned_member(const ValueGraph& graph, ParameterId id, ModuleId idle) {
  const Process& process = graph.process();
  if (process.code.native() == nullptr) return std::nullopt;
  const Parameter& parameter = process.parameters[id];
  const std::string tensor = last_part(parameter.name), owner = last_part(process.module(parameter.module).path);
  const Call created = process.code.own_call(idle != 0 ? process.module(idle).built_at : parameter.declared_at);
  for (const Call& call : functions_that_ran(graph)) {
    const syntax::Outline& outline = process.code.outline(call.file_id);
    if (outline.at(call.line) == nullptr) continue;
    for (const size_t index : outline.body_of(outline.at(call.line)->function)) {
      const syntax::Statement& statement = outline[index];
      if (statement.type != syntax::Statement::Type::Assignment || statement.targets.size() != 1 ||
          statement.value.call(api::kRegistering) != nullptr)
        continue;
      const syntax::Access& target = statement.targets[0];
      const bool is_beside_creation = call.file_id == created.file_id && call.function == created.function;
      if (is_beside_creation ? statement.first <= created.line : target.attributes.empty()) continue;
      const size_t depth = target.attributes.size();
      const std::string& holder = depth > 1 ? target.attributes[depth - 2] : target.variable;
      const bool is_tensor = target.last_name() == tensor && (owner.empty() || depth == 0 || holder == owner);
      if (!is_tensor && (idle == 0 || target.last_name() != last_part(process.module(idle).path))) continue;
      return Cut{blame_member_assignment(target.last_name(), process.site_at_line(call.stack, statement.first)),
                 is_tensor ? Remedy::CopyIntoMember : Remedy::ReplaceModule,
                 {},
                 target.last_name()};
    }
  }
  return std::nullopt;
}

}  // namespace gradblame
