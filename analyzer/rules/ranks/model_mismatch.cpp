#include "analyzer/rules/ranks/model_mismatch.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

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
  const auto found =
      std::find_if(entries.begin(), entries.end(), [&](const Entry& entry) { return entry.name == name; });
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

Finding compare(const Job& job, const Process& usual, const Process& odd, size_t index) {
  const std::vector<Entry> ours = entries_of(usual, usual.wraps[index]), theirs = entries_of(odd, odd.wraps[index]);
  const auto [our, their] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
  Finding finding{.kind = FindingKind::RankDivergence,
                  .message = say(odd, "the ranks gave {ddp} different models"),
                  .cause = {CauseKind::ModelMismatch}};
  for (const auto& [process, own, others] : {std::tuple{&usual, &ours, &theirs}, std::tuple{&odd, &theirs, &ours}}) {
    for (const Entry& entry : *own) {
      const Entry* match = entry_named(*others, entry.name);
      if (!process->parameters[entry.id].is_buffer && (match == nullptr || !(*match == entry)))
        finding.parameters.push_back(process->parameters[entry.id].name);
    }
  }
  const bool only_usual_has = our != ours.end() && entry_named(theirs, our->name) == nullptr &&
                              (their == theirs.end() || entry_named(ours, their->name) != nullptr);
  const Process &owner = only_usual_has ? usual : odd, &other = only_usual_has ? odd : usual;
  const Entry& entry = only_usual_has || their == theirs.end() ? *our : *their;
  const Entry* match = entry_named(only_usual_has ? theirs : ours, entry.name);
  const std::string& name = owner.parameters[entry.id].name;
  StackId stack = creation_of(owner, entry.id, other);
  finding.fixes = {
      "build the model from settings that are the same on every rank, not from a rank's own data; broadcast them first "
      "if need be"};
  if (match == nullptr) {
    finding.cause.label =
        fmt::format("Rank {} creates `{}` here, and rank {} has no such thing", owner.rank, name, other.rank);
  } else if (match->shape != entry.shape) {
    finding.cause.label = fmt::format("`{}` is created here with shape {} on rank {} and {} on rank {}", name,
                                      entry.shape, owner.rank, match->shape, other.rank);
  } else if (match->frozen != entry.frozen) {
    const Process& freezer = entry.frozen ? owner : other;
    finding.cause.label = fmt::format("Only rank {} freezes `{}`, here", freezer.rank, name);
    finding.cause.site =
        freezer.site(freezer.switches_before(freezer.wraps[index].ordinal)[entry.frozen ? entry.id : match->id].stack);
    finding.fixes = {"freeze the same parameters on every rank"};
    stack = 0;
  } else {
    finding.cause.label = fmt::format("Rank {} registers `{}` here, in the place where rank {} has `{}`", owner.rank,
                                      name, other.rank, our->name);
    finding.fixes = {
        "register them in an order that is the same on every rank, such as sorted(...); the order of a set differs "
        "between processes"};
  }
  if (stack != 0) finding.cause.site = owner.site(stack);
  finding.context =
      odd.wraps[index].reducer != 0
          ? say(odd, "{Ddp} copies and averages by position and not by name, so it silently mixes them up.")
          : say(odd, "{Ddp} could not be built, at {0}.", {odd.site(odd.wraps[index].stack).brief()});
  finding.focus.process = job.index_of(owner);
  return finding;
}

}  // namespace

std::optional<Finding> find_model_mismatch(const Job& job) {
  for (size_t index = 0; index < job.processes[0]->wraps.size(); ++index) {
    std::vector<std::pair<std::vector<Entry>, std::vector<const Process*>>> variants;
    for (const auto& process : job.processes) {
      if (index >= process->wraps.size() || process->wraps[index].kind != "DDP") continue;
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
    Finding finding = compare(job, *variants[0].second[0], *variants[1].second[0], index);
    for (const auto& variant : variants) {
      for (const Process* process : variant.second) {
        finding.ranks.push_back(process->rank);
        if (&variant != variants.data()) finding.cause.ranks.push_back(process->rank);
      }
    }
    return finding;
  }
  return std::nullopt;
}

}  // namespace gradblame
