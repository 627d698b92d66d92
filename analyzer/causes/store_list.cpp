#include "analyzer/causes/store_list.h"

#include <algorithm>
#include <set>

#include "analyzer/lore/api.h"

namespace gradblame {
namespace {

bool is_made_with_bound(const syntax::Outline& outline, const std::string& container) {
  return std::ranges::any_of(outline.assignments_to(container), [&](size_t index) {
    const syntax::Statement& made = outline[index];
    const auto target = std::ranges::find(made.targets, container, &syntax::Access::last_name);
    const syntax::Expression& value = made.parts.size() == made.targets.size()
                                          ? made.parts[static_cast<size_t>(target - made.targets.begin())]
                                          : made.value;
    return value.argument(api::kMostEntries) != nullptr;
  });
}

}  // namespace

void StoreList::note_emptied(const std::string& container, bool in_each_step) {
  if (container.empty()) return;
  bool& known = emptied_in_each_step_[container];
  known = known || in_each_step;
}

std::vector<GraphStore> StoreList::ranked(const Process& process) const {
  std::vector<Candidate> fitting;
  for (Candidate each : candidates_) {
    const auto emptied = emptied_in_each_step_.find(each.container);
    if (emptied != emptied_in_each_step_.end()) {
      if (emptied->second) continue;
      each.grounds = std::max(each.grounds, StoreGrounds::Sometimes);
    }
    if (!is_made_with_bound(process.code.outline(each.call.file_id), each.container)) fitting.push_back(each);
  }
  std::ranges::stable_sort(fitting, {}, &Candidate::grounds);
  std::vector<GraphStore> stores;
  std::set<std::pair<trace::StringId, uint32_t>> lines;
  for (const Candidate& each : fitting) {
    if (each.grounds == StoreGrounds::Guessed && fitting[0].grounds != StoreGrounds::Guessed) break;
    if (lines.emplace(each.call.file_id, each.line).second)
      stores.push_back({process.site_at_line(each.call.stack, each.line), each.is_handed_on,
                        each.grounds == StoreGrounds::Guessed, each.variable});
  }
  return stores;
}

}  // namespace gradblame
