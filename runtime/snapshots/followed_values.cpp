#include "runtime/snapshots/followed_values.h"

namespace gradblame::runtime::snapshots {

uint32_t FollowedValues::add(trace::TensorId tensor, Value value) {
  values.push_back(std::move(value));
  return by_tensor[tensor] = static_cast<uint32_t>(values.size() - 1);
}

void FollowedValues::keep_way_to(const std::vector<Operand>& roots, Snapshot& snapshot) {
  std::vector<uint32_t> found;
  const auto keep = [&](uint32_t index) {
    if (!std::exchange(values[index].is_kept, true)) found.push_back(index);
  };
  for (const Operand& root : roots) {
    if (const auto known = by_tensor.find(root.id); known != by_tensor.end()) keep(known->second);
  }
  for (size_t next = 0; next < found.size(); ++next) std::ranges::for_each(values[found[next]].sources, keep);
  std::ranges::sort(found);
  bool has_draw = false;
  for (const uint32_t index : found) {
    Value& value = values[index];
    if (value.drawn_by != 0 && (!value.is_of_weights || value.sketch || !std::exchange(has_draw, true)))
      snapshot.entries.push_back({{.role = SnapshotRole::Draw,
                                   .flags = value.is_of_weights ? uint8_t{0} : snapshot_flag::kDrawn,
                                   .op = value.drawn_by}});
    if (value.digest) snapshot.entries.push_back(*value.digest);
    if (!value.sketch) continue;
    for (const uint32_t source : value.sources) {
      if (const std::optional<uint32_t> entry = values[source].entry) value.sketch->entry.sources.push_back(*entry);
    }
    value.entry = static_cast<uint32_t>(snapshot.entries.size());
    snapshot.entries.push_back(std::move(*value.sketch));
  }
}

}  // namespace gradblame::runtime::snapshots
