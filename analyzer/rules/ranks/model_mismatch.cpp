#include "analyzer/rules/ranks/model_mismatch.h"

#include <algorithm>
#include <set>

namespace gradblame {
namespace {

struct Entry {
  std::string name;  // Within the wrapped module.
  std::string_view shape;
  bool frozen;
  ParameterId id;

  bool operator==(const Entry& other) const {
    return name == other.name && shape == other.shape && frozen == other.frozen;
  }
};

std::vector<Entry> entries_of(const Process& process, const Wrap& wrap) {
  const std::set<ParameterId> frozen(wrap.frozen.begin(), wrap.frozen.end());
  const std::string& prefix = process.module(wrap.module).path;
  std::vector<Entry> entries;
  for (const ParameterList* list : {&wrap.parameters, &wrap.buffers}) {
    for (const ParameterId id : *list) {
      std::string name = process.parameters[id].name;
      name.erase(0, name.rfind('/') + 1);
      if (!prefix.empty() && name.starts_with(prefix + ".")) name.erase(0, prefix.size() + 1);
      entries.push_back({name, process.parameters[id].shape, frozen.contains(id), id});
    }
  }
  return entries;
}

const Entry* entry_named(const std::vector<Entry>& entries, const std::string& name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found == entries.end() ? nullptr : &*found;
}

// A module that only one rank has is blamed where it is built, not where its layers are.
StackId creation_of(const Process& process, ParameterId id, const Process& other) {
  std::set<std::string_view> their_modules;
  for (const auto& [number, module] : other.modules) their_modules.insert(module.path);
  StackId stack = process.parameters[id].declared_at;
  for (ModuleId module = process.parameters[id].module;
       module != 0 && !their_modules.contains(process.module(module).path); module = process.module(module).parent) {
    if (process.module(module).built_at != 0) stack = process.module(module).built_at;
  }
  return stack;
}

ModelMismatch compare_models(const Process& usual, const Process& outlier, size_t index) {
  const std::vector<Entry> ours = entries_of(usual, usual.wraps[index]),
                           theirs = entries_of(outlier, outlier.wraps[index]);
  const auto [our, their] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
  ModelMismatch fault{.outlier = &outlier, .wrap = &outlier.wraps[index]};
  for (const auto& [process, own, others] :
       {std::tuple{&usual, &ours, &theirs}, std::tuple{&outlier, &theirs, &ours}}) {
    for (const Entry& entry : *own) {
      const Entry* match = entry_named(*others, entry.name);
      if (!process->parameters[entry.id].is_buffer && (match == nullptr || !(*match == entry)))
        fault.parameters.push_back(process->parameters[entry.id].name);
    }
  }
  const auto is_in = [](const std::vector<Entry>& entries, auto entry) {
    return entry_named(entries, entry->name) != nullptr;
  };
  const bool outlier_has_extra = their != theirs.end() && !is_in(ours, their);
  const bool only_usual_has = their == theirs.end() || (our != ours.end() && !is_in(theirs, our) && !outlier_has_extra);
  const Process &owner = only_usual_has ? usual : outlier, &other = only_usual_has ? outlier : usual;
  const Entry& entry = only_usual_has ? *our : *their;
  const Entry* match = entry_named(only_usual_has ? theirs : ours, entry.name);
  fault.owner = fault.blamed = &owner;
  fault.other = &other;
  fault.id = entry.id;
  fault.blamed_at = creation_of(owner, entry.id, other);
  if (match == nullptr) {
    fault.reason = ModelMismatch::Reason::Missing;
  } else if (match->shape != entry.shape) {
    fault.reason = ModelMismatch::Reason::Shape;
    fault.others_id = match->id;
  } else if (match->frozen != entry.frozen) {
    fault.reason = ModelMismatch::Reason::Frozen;
    fault.blamed = entry.frozen ? &owner : &other;
    fault.blamed_at =
        fault.blamed->switches_before(fault.blamed->wraps[index].ordinal)[entry.frozen ? entry.id : match->id].stack;
  } else {
    fault.reason = ModelMismatch::Reason::Order;
    fault.usual_name = our != ours.end() ? our->name : entry.name;
  }
  return fault;
}

}  // namespace

std::optional<ModelMismatch> find_model_mismatch(const Job& job) {
  for (size_t index = 0; index < job.processes[0]->wraps.size(); ++index) {
    std::vector<std::pair<std::vector<Entry>, std::vector<const Process*>>> variants;
    for (const auto& process : job.processes) {
      if (index >= process->wraps.size() || process->wraps[index].kind != kDdp) continue;
      const Wrap& wrap = process->wraps[index];
      if (wrap.is_earlier()) continue;
      // Wrappers on subgroups may rightly hold different stages of a model.
      if (wrap.reducer != 0 && process->groups.at(process->reducers.at(wrap.reducer).group).size != job.world_size())
        continue;
      std::vector<Entry> entries = entries_of(*process, wrap);
      auto variant =
          std::find_if(variants.begin(), variants.end(), [&](const auto& known) { return known.first == entries; });
      if (variant == variants.end()) variant = variants.insert(variant, {entries, {}});
      variant->second.push_back(process.get());
    }
    if (variants.size() < 2) continue;
    std::stable_sort(variants.begin(), variants.end(),
                     [](const auto& left, const auto& right) { return left.second.size() > right.second.size(); });
    ModelMismatch fault = compare_models(*variants[0].second[0], *variants[1].second[0], index);
    for (const auto& variant : variants) {
      for (const Process* process : variant.second) {
        fault.ranks.push_back(process->rank);
        if (&variant != variants.data()) fault.outlying_ranks.push_back(process->rank);
      }
    }
    return fault;
  }
  return std::nullopt;
}

}  // namespace gradblame
