// Whether a step read the same samples. Digests add up, so that the split over ranks and micro-batches is no matter.
#include <fmt/core.h>

#include "analyzer/compare/stages.h"

namespace gradblame::compare {
namespace {

// Relative to a digest's scale, by about which those of other data differ.
constexpr double kWideDigests = 1e-3, kNarrowDigests = 5e-2;
constexpr double kRoundingOfSum = 1e-5;

struct Digest {
  double sum = 0, squares = 0;
  uint64_t count = 0;
  bool is_narrow = false;

  static Digest of(const SnapshotEntry& entry) {
    return {entry.numbers[0], std::pow(entry.numbers[1], 2), entry.count, entry.has(snapshot_flag::kNarrow)};
  }

  void add(const Digest& other) {
    *this = {sum + other.sum, squares + other.squares, count + other.count, other.is_narrow};
  }

  bool is_like(const Digest& other) const {
    const double tolerance = is_narrow || other.is_narrow ? kNarrowDigests : kWideDigests;
    return std::abs(sum - other.sum) <=
               tolerance * std::sqrt(std::max(squares, other.squares)) + kRoundingOfSum * std::abs(sum) &&
           distance_between(squares, other.squares) <= tolerance;
  }
};

bool has_digest(const SnapshotEntry& entry) { return entry.role == SnapshotRole::Data && entry.numbers.size() == 2; }

// What one operand of one line got, in all micro-batches on all ranks.
struct DataSlot {
  const Process* process;
  const SnapshotEntry* first;
  Digest total{};
  std::map<int, Digest> by_rank{};
  bool is_constant = true;  // As positions or a causal mask, of which each micro-batch has its own copy.

  bool is_target() const { return first->has(snapshot_flag::kTarget); }
  bool is_like(const DataSlot& other) const {
    return total.is_like(other.total) ||
           (is_constant && other.is_constant && Digest::of(*first).is_like(Digest::of(*other.first)));
  }
  bool is_alike_on_all_ranks() const {
    return by_rank.size() > 1 &&
           std::ranges::all_of(by_rank, [&](const auto& each) { return each.second.is_like(by_rank.begin()->second); });
  }
};

std::vector<DataSlot> data_slots_of(const Round& round) {
  std::vector<DataSlot> slots;
  std::map<std::pair<std::string, uint64_t>, size_t> places;
  for (const RankValues& rank : round.ranks) {
    for (const SnapshotEntry& entry : rank.entries) {
      if (!has_digest(entry)) continue;
      const StackId stack = rank.process->event_at(entry.op).stack;
      const auto [place, is_new] = places.try_emplace({rank.process->code.line_key(stack), entry.part}, slots.size());
      if (is_new) slots.push_back({rank.process, &entry});
      DataSlot& slot = slots[place->second];
      slot.total.add(Digest::of(entry));
      slot.by_rank[rank.process->rank].add(Digest::of(entry));
      slot.is_constant = slot.is_constant && is_same_digest(entry, *slot.first);
    }
  }
  return slots;
}

bool has_like(const std::vector<DataSlot>& slots, const DataSlot& wanted) {
  return std::ranges::any_of(slots, [&](const DataSlot& each) { return each.is_like(wanted); });
}

// Masks and positions follow the padding, and so the split. Only the model's input and the loss's targets must agree.
const DataSlot* other_slot(const std::vector<DataSlot>& first, const std::vector<DataSlot>& second) {
  if (!has_like(first, second[0]) && !has_like(second, first[0])) return second.data();
  const auto is_known_target = [&](const DataSlot& each) {
    return each.is_target() &&
           std::ranges::any_of(first, [&](const DataSlot& other) { return other.is_target() && other.is_like(each); });
  };
  const auto target = std::ranges::find_if(second, &DataSlot::is_target);
  const bool both_have_targets = target != second.end() && std::ranges::any_of(first, &DataSlot::is_target);
  return both_have_targets && std::ranges::none_of(second, is_known_target) ? &*target : nullptr;
}

}  // namespace

bool is_same_digest(const SnapshotEntry& first, const SnapshotEntry& second) {
  return has_digest(first) && has_digest(second) && first.count == second.count &&
         Digest::of(first).is_like(Digest::of(second));
}

Agreement data_agreement(const Round& first, const Round& second) {
  const std::vector<DataSlot> before = data_slots_of(first), after = data_slots_of(second);
  if (before.empty() || after.empty()) return Agreement::Unknown;
  return other_slot(before, after) != nullptr ? Agreement::Other : Agreement::Same;
}

ValueDifference describe_data(const RoundPair& pair) {
  const std::array slots = {data_slots_of(pair.first), data_slots_of(pair.second)};
  const DataSlot& slot = *other_slot(slots[0], slots[1]);
  const bool is_input = &slot == slots[1].data();
  ValueDifference found{
      .stage = Stage::Data,
      .message = is_input ? "the runs read other data" : "the runs read the same inputs, and other targets",
      .places = {{is_input ? "It meets the weights here" : "They enter the loss here",
                  slot.process->site_of(slot.first->op)}},
      .fixes = {"seed the sampler and the augmentations alike, and give both runs the same global batch"}};
  if (!is_input) {
    found.fixes = {"compare how the runs make, shift and mask their labels"};
    return found;
  }
  for (const size_t run : {1U, 0U}) {
    if (!slots.at(run)[0].is_alike_on_all_ranks() || slots.at(1 - run)[0].is_alike_on_all_ranks()) continue;
    const size_t ranks = slots.at(run)[0].by_rank.size();
    found.cause = DifferenceCause::SameShard;
    found.message = fmt::format("{} ranks of {} read the same data", ranks == 2 ? "both" : fmt::format("all {}", ranks),
                                run_name(run));
    found.fixes = {"give each rank its own shard, as DistributedSampler does"};
    return found;
  }
  if (const uint64_t before = slots[0][0].total.count; before != slot.total.count)
    found.remarks.push_back(
        fmt::format("Over all ranks and micro-batches, the step's input has {} in the first run, and {} in the second.",
                    counted(before, "number"), slot.total.count));
  if (pair.drift.starts_midway && pair.drift.rounds == 0)
    found.fixes = {
        "resume the data too: set the sampler's epoch and seed, and skip the batches that were read before the "
        "checkpoint"};
  const std::optional<ValueDifference::Place> draw =
      slot.first->has(snapshot_flag::kDrawn) ? first_draw(pair.second, 1, true) : std::nullopt;
  if (draw) found.places.push_back({"It is made of the random numbers that are drawn here", draw->site});
  return found;
}

}  // namespace gradblame::compare
