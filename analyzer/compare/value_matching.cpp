#include "analyzer/compare/value_matching.h"

namespace gradblame::compare {
namespace {

// A mean of very different numbers can be nearly the same, so a single number clears its sources only if it is nearer.
constexpr double kShareOfToleranceForOne = 1e-2;
constexpr double kLeastJump = 10;  // Over the distance of the sources.

std::pair<uint64_t, double> size_of(const Measured& value) {
  const double length = value.sketch.length();
  return {value.count, std::isnan(length) ? INFINITY : length};
}

}  // namespace

ValueSet::ValueSet(std::vector<Measured> values) : values_(std::move(values)) {
  std::ranges::sort(values_, {}, size_of);
}

double ValueSet::distance_to(const Measured& value, double at_most) const {
  const auto [count, length] = size_of(value);
  const double reach = std::isinf(length) ? 0 : 2 * at_most * std::max(length, scale_of_sketch(value));
  double least = INFINITY;
  for (auto each = std::ranges::lower_bound(values_, std::pair(count, length - reach), {}, size_of);
       each != values_.end() && size_of(*each) <= std::pair(count, length + reach) && least > 0; ++each)
    least = std::min(least, distance_between(*each, value));
  return least <= at_most ? least : INFINITY;
}

ValueSet values_of(const RankValues& rank, SnapshotRole role) {
  std::vector<Measured> values;
  for (const SnapshotEntry& entry : rank.entries) {
    if (entry.role == role && !entry.numbers.empty()) values.push_back(Measured::of(entry));
  }
  return ValueSet(std::move(values));
}

Parting find_parting(const RankValues& rank, SnapshotRole role, const ValueSet& others, double tolerance,
                     const std::function<bool(const SnapshotEntry&)>& is_end) {
  const std::vector<SnapshotEntry>& entries = rank.entries;
  std::vector<bool> is_source(entries.size()), matters(entries.size());
  for (const SnapshotEntry& entry : entries) {
    for (const uint32_t source : entry.sources) is_source[source] = true;
  }
  Parting parting;
  const auto distance_at = [&](size_t index, double at_most) {
    return others.distance_to(Measured::of(entries[index]), at_most);
  };
  for (size_t index = entries.size(); index-- > 0;) {
    const SnapshotEntry& entry = entries[index];
    const bool ends = entry.role == role && !is_source[index] && is_end(entry);
    parting.has_ends = parting.has_ends || (ends && !entry.numbers.empty());
    if (entry.role != role || (!ends && !matters[index])) continue;
    const double distance = entry.numbers.empty() ? NAN : distance_at(index, tolerance);
    if (distance <= tolerance * (entry.count == 1 ? kShareOfToleranceForOne : 1)) continue;
    for (const uint32_t source : entry.sources) matters[source] = true;
    if (std::isinf(distance)) parting = {parting.has_ends, true, &entry};
  }
  if (parting.entry == nullptr) return parting;
  const SnapshotEntry& found = *parting.entry;
  for (const uint32_t source : found.sources) {
    const SnapshotEntry& before = entries[source];
    if (before.role != role || before.has(snapshot_flag::kIntegers)) continue;
    const bool is_gradual =
        !before.numbers.empty() &&
        std::isfinite(others.distance_to(Measured::of(found), kLeastJump * distance_at(source, tolerance)));
    if (before.numbers.empty() || is_gradual) parting.entry = nullptr;
  }
  return parting;
}

}  // namespace gradblame::compare
