#include "analyzer/model/names.h"

#include <algorithm>
#include <set>

#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMaxDepth = trace::kMaxStackDepth;  // No deeper module could be called.
constexpr size_t kMostWrappers = 16;

bool is_wrapper_link(const Module& parent, const Module::Member& member) {
  if (!member.is_child) return false;
  if (member.name == api::kWrapped) return parent.is_wrapper || is_one_of(parent.type, api::kWrappers);
  return is_one_of(member.name, api::kWrappedOnly);
}

std::string short_site(const Process& process, StackId stack) {
  const std::vector<Call> calls = process.code.own_calls(stack);
  if (calls.empty()) return {};
  const auto user =
      std::find_if(calls.rbegin(), calls.rend(), [](const Call& call) { return call.origin == Origin::User; });
  const Call& call = user != calls.rend() ? *user : calls.back();
  return "@" + std::string(file_name_of(call.file)) + ":" + std::to_string(call.line);
}

class Namer {
 public:
  explicit Namer(Process& process) : process_(process), root_of_(process.parameters.size()) {}

  void run() {
    const std::vector<ModuleId> roots = roots_by_size();
    for (const ModuleId root : roots) walk(root, {root, 0, "", nullptr}, 0);
    // What was swapped out of a model keeps the name that it had there.
    for (size_t index = 0; index < former_.size(); ++index) {
      const auto [member, place] = former_[index];
      visit(*member, place, 0);
    }
    for (const auto& [id, module] : process_.modules) walk(id, {id, 0, "", nullptr}, 0);
    qualify_collisions();
    name_loose_parameters();
  }

 private:
  struct Place {
    ModuleId root, parent;
    std::string path;
    const Module::Member* swapped_out;
  };

  size_t size_of(ModuleId id, std::set<ModuleId>& seen, size_t depth) const {
    if (depth > kMaxDepth || !seen.insert(id).second) return 0;
    const Module& module = process_.module(id);
    size_t size = 0;
    for (const Module::Member& member : module.members) {
      if (!member.current) continue;
      size += (is_wrapper_link(module, member) ? 0 : 1) + (member.is_child ? size_of(member.id, seen, depth + 1) : 0);
    }
    return size;
  }

  std::vector<ModuleId> roots_by_size() const {
    std::set<ModuleId> children;
    for (const auto& [id, module] : process_.modules) {
      for (const Module::Member& member : module.members) {
        if (member.is_child && !is_wrapper_link(module, member)) children.insert(member.id);
      }
    }
    // A module inside a wrapper that is itself a child is no root.
    for (const ModuleId child : std::set(children)) children.insert(unwrapped(process_, child));
    std::vector<std::pair<size_t, ModuleId>> sized;
    for (const auto& [id, module] : process_.modules) {
      std::set<ModuleId> seen;
      if (!children.contains(id) && unwrapped(process_, id) == id) sized.emplace_back(size_of(id, seen, 0), id);
    }
    std::stable_sort(sized.begin(), sized.end(),
                     [](const auto& left, const auto& right) { return left.first > right.first; });
    std::vector<ModuleId> roots;
    roots.reserve(sized.size());
    for (const auto& root : sized) roots.push_back(root.second);
    return roots;
  }

  void walk(ModuleId id, const Place& place, size_t depth) {
    const auto found = process_.modules.find(id);
    if (found == process_.modules.end() || depth > kMaxDepth || !placed_.insert(id).second) return;
    Module& module = found->second;
    module.parent = place.parent;
    module.path = place.path;
    for (const bool children : {false, true}) {
      for (const Module::Member& member : module.members) {
        if (member.is_child != children) continue;
        Place inner{place.root, id, place.path, member.current ? place.swapped_out : &member};
        if (!is_wrapper_link(module, member)) inner.path.append(inner.path.empty() ? "" : ".").append(member.name);
        if (member.current) {
          visit(member, inner, depth + 1);
        } else {
          former_.emplace_back(&member, inner);
        }
      }
    }
  }

  void visit(const Module::Member& member, const Place& place, size_t depth) {
    if (member.is_child) return walk(member.id, place, depth);
    Parameter& parameter = process_.parameters[member.id];
    if (!parameter.name.empty()) {
      if (place.swapped_out == nullptr && place.root == root_of_[member.id] && place.path != parameter.name)
        parameter.aliases.push_back(place.path);
      return;
    }
    parameter.name = place.path;
    parameter.module = place.parent;
    parameter.replaced = place.swapped_out != nullptr;
    parameter.replaced_at = parameter.replaced ? place.swapped_out->replaced_at : 0;
    root_of_[member.id] = place.root;
  }

  std::set<ModuleId> trained_roots() const {
    std::set<ModuleId> trained;
    for (ParameterId id = 0; id < process_.parameters.size(); ++id) {
      if (process_.parameters[id].gradients > 0 || process_.parameters[id].wrap != kNone) trained.insert(root_of_[id]);
    }
    for (const auto& [number, optimizer] : process_.optimizers) {
      for (const ParameterId id : process_.list(optimizer.held)) trained.insert(root_of_[id]);
    }
    return trained;
  }

  // A copy that is not trained (an average, a teacher) must not spoil the trained model's names.
  void qualify_collisions() {
    const std::set<ModuleId> trained = trained_roots();
    std::map<std::string, std::set<ModuleId>> roots_by_name;
    for (ParameterId id = 0; id < root_of_.size(); ++id) {
      if (root_of_[id] != 0) roots_by_name[process_.parameters[id].name].insert(root_of_[id]);
    }
    std::map<ModuleId, std::string> prefixes;
    for (const auto& [name, roots] : roots_by_name) {
      const auto rivals =
          std::count_if(roots.begin(), roots.end(), [&](ModuleId root) { return trained.contains(root); });
      for (const ModuleId root : roots) {
        if (roots.size() > 1 && (rivals > 1 || !trained.contains(root))) prefixes[root];
      }
    }
    for (auto& [root, prefix] : prefixes) {
      Module& module = process_.modules[root];
      module.stem = unique(std::string(module.type) + short_site(process_, module.built_at));
      prefix = module.stem + "/";
    }
    for (ParameterId id = 0; id < root_of_.size(); ++id) {
      if (const auto prefix = prefixes.find(root_of_[id]); prefix != prefixes.end())
        process_.parameters[id].name.insert(0, prefix->second);
    }
  }

  void name_loose_parameters() {
    for (Parameter& parameter : process_.parameters) {
      if (parameter.name.empty()) parameter.name = unique(loose_name(process_, parameter.declared_at));
    }
  }

  std::string unique(const std::string& name) {
    const int count = ++uses_[name];
    return count == 1 ? name : name + "#" + std::to_string(count);
  }

  Process& process_;
  std::vector<ModuleId> root_of_;
  std::set<ModuleId> placed_;
  std::vector<std::pair<const Module::Member*, Place>> former_;
  std::map<std::string, int> uses_;
};

}  // namespace

std::string lasting_name(const Process& process, const std::string& name) {
  if (name.find('@') == std::string::npos) return name;
  std::string spoken = process.spoken(name);
  if (const size_t line = spoken.find(':', spoken.find('@')); line != std::string::npos)
    spoken.erase(line, spoken.find_first_not_of("0123456789", line + 1) - line);
  return spoken;
}

ModuleId unwrapped(const Process& process, ModuleId id) {
  for (size_t depth = 0; depth < kMostWrappers; ++depth) {
    const Module& module = process.module(id);
    const auto link = std::find_if(module.members.begin(), module.members.end(), [&](const Module::Member& member) {
      return member.current && is_wrapper_link(module, member);
    });
    if (link == module.members.end()) break;
    id = link->id;
  }
  return id;
}

bool builds_module(const Process& process, const Call& call) {
  // In an unnamed namespace, a C++ constructor goes by the name of its class alone.
  const auto is_its_class = [&](const auto& module) {
    const std::string_view type = module.second.type;
    return !type.empty() && (is_constructor(call) ? call.function.starts_with(type)
                                                  : process.code.native() != nullptr && call.function == type);
  };
  return (is_constructor(call) && call.module != 0) || std::ranges::any_of(process.modules, is_its_class);
}

std::string loose_name(const Process& process, StackId made) { return "Parameter" + short_site(process, made); }

void assign_names(Process& process) { Namer(process).run(); }

}  // namespace gradblame
