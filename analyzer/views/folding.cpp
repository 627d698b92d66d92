#include "analyzer/views/folding.h"

#include <algorithm>
#include <tuple>

#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

using Bundle = Folding::Bundle;

constexpr size_t kShortestRepeat = 3, kShortestMixedRepeat = 6, kUnfoldedAtOnce = 16, kLinksPerBox = 3;
constexpr size_t kRoomForHarm = 20, kRoomBesideMarks = 6, kRoomWhenHealthy = 16, kMostTries = 60;

auto state_of(const Part& part) {
  return std::tuple(!part.harmed.empty(), part.harmed.size() == part.parameters.size() && !part.harmed.empty(),
                    part.live, part.backward);
}

class Folder {
 public:
  Folder(const Flow& flow, const Opened& opened) : flow_(flow), opened_(opened), bundle_of_(flow.parts.size()) {
    add_children(0);
    for (PartId id = 1; id < flow.parts.size(); ++id) {
      if (bundle_of_[id] == 0) bundle_of_[id] = bundle_of_[flow.parts[id].parent];
    }
    for (const auto& [ends, live] : flow.links) link(bundle_of_[ends.first], bundle_of_[ends.second], live);
  }

  // An op that reads parameters has a second box for them.
  size_t boxes() const {
    return bundles_.size() + static_cast<size_t>(std::count_if(bundles_.begin(), bundles_.end(), [&](const auto& each) {
             return each.second.type == Bundle::Type::Ops && !part(each.first).parameters.empty();
           }));
  }

  bool fits(size_t most) const {
    size_t links = 0;
    for (const auto& [id, targets] : to_) links += targets.size();
    return boxes() <= most && links <= most * kLinksPerBox;
  }

  // Ops join the one that takes their result, unless other lines meet there too, as a loss's terms do.
  void join_chains() {
    for (const PartId id : glue()) {
      const auto reshapes = [](std::string_view op) { return ops::has(op, ops::OnlyReshapes); };
      if (std::ranges::all_of(part(id).ops, reshapes)) bypass(id);
    }
    for (const PartId id : glue()) {
      if (to_[id].size() != 1) continue;
      const PartId next = to_[id].begin()->first;
      if (is_glue(next) && part(next).parent == part(id).parent && state_of(part(next)) == state_of(part(id)) &&
          (from_[next].size() == 1 || line_of(id) == line_of(next)))
        merge(id, next);
    }
  }

  void drop_glue() {
    for (const PartId id : glue()) bypass(id);
  }

  void join_siblings() {
    std::map<std::pair<PartId, decltype(state_of(Part()))>, std::vector<PartId>> alike;
    for (const auto& [id, bundle] : bundles_) {
      if (part(id).marks == 0) alike[{part(id).parent, state_of(part(id))}].push_back(id);
    }
    for (const auto& [key, members] : alike) {
      if (members.size() < kShortestRepeat) continue;
      for (size_t index = 1; index < members.size(); ++index) merge(members[index], members[0]);
      bundles_[members[0]].type = Bundle::Type::Others;
    }
  }

  Folding finish() {
    Folding folding{std::move(bundles_), {}};
    for (auto& [id, bundle] : folding.bundles) std::sort(bundle.parts.begin(), bundle.parts.end());
    for (const auto& [source, targets] : to_) {
      for (const auto& [target, live] : targets) folding.links[{source, target}] = live;
    }
    return folding;
  }

 private:
  const Part& part(PartId id) const { return flow_.parts[id]; }
  uint32_t line_of(PartId id) const { return flow_.process.code.own_call(part(id).stack).line; }

  void add(Bundle::Type type, const std::vector<PartId>& parts) {
    for (const PartId id : parts) bundle_of_[id] = parts[0];
    bundles_[parts[0]] = {type, parts};
  }

  void end_run(std::vector<PartId>& run) {
    const auto type_of = [&](PartId id) { return flow_.process.module(part(id).module).type; };
    const bool alike = std::all_of(run.begin(), run.end(), [&](PartId id) { return type_of(id) == type_of(run[0]); });
    if (run.size() >= (alike ? kShortestRepeat : kShortestMixedRepeat)) {
      add(Bundle::Type::Repeat, run);
    } else {
      for (const PartId id : run) add(Bundle::Type::Module, {id});
    }
    run.clear();
  }

  // Modules that one line calls in turn are a run, however they are named.
  void add_children(PartId scope) {
    std::map<StackId, std::vector<PartId>> runs;
    for (const PartId id : part(scope).children) {
      const Part& child = part(id);
      if (child.module == 0) {
        add(Bundle::Type::Ops, {id});
        continue;
      }
      std::vector<PartId>& run = runs[child.stack];
      const bool stands_apart = opened_.contains(id) || child.marks > 0;
      if (stands_apart || (!run.empty() && state_of(part(run[0])) != state_of(child))) end_run(run);
      if (!stands_apart) {
        run.push_back(id);
      } else if (child.has_inside || child.marks > 1) {
        add_children(id);
      } else {
        add(Bundle::Type::Module, {id});
      }
    }
    for (auto& [stack, run] : runs) end_run(run);
  }

  // Ops that only lead from one box to the next.
  bool is_glue(PartId id) const { return part(id).module == 0 && part(id).marks == 0 && part(id).parameters.empty(); }

  std::vector<PartId> glue() const {
    std::vector<PartId> found;
    for (const auto& [id, bundle] : bundles_) {
      if (is_glue(id)) found.push_back(id);
    }
    return found;
  }

  void link(PartId source, PartId target, bool live) {
    if (source != target) from_[target][source] = to_[source][target] = to_[source][target] || live;
  }

  void remove(PartId id) {
    for (const auto& [source, live] : from_[id]) to_[source].erase(id);
    for (const auto& [target, live] : to_[id]) from_[target].erase(id);
    from_.erase(id);
    to_.erase(id);
    bundles_.erase(id);
  }

  void bypass(PartId id) {
    for (const auto& [source, live_in] : from_[id]) {
      for (const auto& [target, live_out] : to_[id]) link(source, target, live_in && live_out);
    }
    remove(id);
  }

  void merge(PartId id, PartId into) {
    for (const auto& [source, live] : from_[id]) link(source, into, live);
    for (const auto& [target, live] : to_[id]) link(into, target, live);
    const std::vector<PartId>& moved = bundles_[id].parts;
    bundles_[into].parts.insert(bundles_[into].parts.end(), moved.begin(), moved.end());
    remove(id);
  }

  const Flow& flow_;
  const Opened& opened_;
  std::vector<PartId> bundle_of_;
  std::map<PartId, Bundle> bundles_;
  std::map<PartId, std::map<PartId, bool>> to_, from_;
};

bool is_partly_harmed(const Part& part) { return !part.harmed.empty() && part.harmed.size() < part.parameters.size(); }

}  // namespace

Opened opened_at_first(const Flow& flow) {
  const bool has_marks =
      !flow.parts[0].harmed.empty() || std::any_of(flow.parts.begin(), flow.parts.end(),
                                                   [](const Part& part) { return part.is_cause || part.is_victim; });
  const auto worth = [&](PartId id) {
    return std::pair(is_partly_harmed(flow.parts[id]), flow.parts[id].parameters.size());
  };
  Opened opened, tried;
  while (tried.size() < kMostTries) {
    PartId best = 0;
    for (const auto& [id, bundle] : Folder(flow, opened).finish().bundles) {
      const bool may_open = bundle.type == Bundle::Type::Module || is_partly_harmed(flow.parts[id]);
      if (may_open && flow.parts[id].has_inside && !tried.contains(id) && (best == 0 || worth(id) > worth(best)))
        best = id;
    }
    if (best == 0) break;
    tried.insert(best);
    opened.insert(best);
    Folder folder(flow, opened);
    folder.join_chains();
    if (worth(best).first) folder.drop_glue();
    if (!folder.fits(worth(best).first ? kRoomForHarm : has_marks ? kRoomBesideMarks : kRoomWhenHealthy))
      opened.erase(best);
  }
  return opened;
}

Folding fold(const Flow& flow, const Opened& opened, size_t most) {
  Folder folder(flow, opened);
  folder.join_chains();
  const size_t most_with_glue = most * 3 / 5;
  if (!folder.fits(most_with_glue)) folder.drop_glue();
  if (!folder.fits(most)) folder.join_siblings();
  return folder.finish();
}

Folding fold_nothing(const Flow& flow) {
  Folding folding{{}, flow.links};
  for (PartId id = 1; id < flow.parts.size(); ++id) {
    if (flow.parts[id].module == 0) folding.bundles[id] = {Bundle::Type::Ops, {id}};
  }
  return folding;
}

std::vector<PartId> parts_that_unfold(const Flow& flow, const Bundle& bundle) {
  if (bundle.type == Bundle::Type::Ops || bundle.type == Bundle::Type::Others) return {};
  if (flow.parts[bundle.parts[0]].has_inside) return {bundle.parts[0]};
  if (bundle.type == Bundle::Type::Module) return {};
  std::vector<PartId> first = bundle.parts;
  first.resize(std::min(first.size(), kUnfoldedAtOnce));
  return first;
}

}  // namespace gradblame
