#include "analyzer/compare/rank_pair.h"

namespace gradblame::compare {
namespace {

constexpr double kWideOps = 1e-4, kNarrowOps = 3e-2;

const SnapshotEntry* first_entry(const RankValues& rank, SnapshotRole role) {
  const auto found = std::ranges::find(rank.entries, role, &SnapshotEntry::role);
  return found != rank.entries.end() ? &*found : nullptr;
}

// The digest is the same for samples in any order, and the sketch is not.
bool is_reordered(const RankValues& one, const RankValues& other) {
  const SnapshotEntry *first = first_entry(one, SnapshotRole::Input), *second = first_entry(other, SnapshotRole::Input);
  return first != nullptr && second != nullptr && first->count == second->count &&
         distance_between(first->norm, second->norm) < kWideOps &&
         distance_between(Measured::of(*first), Measured::of(*second)) > kNarrowOps;
}

}  // namespace

Event RankPair::op(size_t run) const { return ranks.at(run)->process->event_at(partings.at(run).entry->op); }

std::string_view RankPair::name_of_op(size_t run, Ordinal op) const {
  const Process& process = *ranks.at(run)->process;
  return process.trace.text(process.event_at(op).name);
}

ValueDifference::Place RankPair::place(size_t run, std::string label) const {
  return {std::move(label), ranks.at(run)->process->site(op(run).stack), run == 0};
}

double op_tolerance(const RoundPair& pair) {
  return (pair.is_narrow ? kNarrowOps : kWideOps) + kMostGrowth * pair.weight_distance;
}

bool split_alike(const Round& first, const Round& second) {
  return !first.ranks.empty() &&
         std::ranges::equal(first.ranks, second.ranks, [](const RankValues& one, const RankValues& other) {
           const SnapshotEntry* data = first_entry(one, SnapshotRole::Data);
           const auto is_same = [&](const SnapshotEntry& each) { return is_same_digest(*data, each); };
           return one.backwards == other.backwards && !is_reordered(one, other) &&
                  (data == nullptr || std::ranges::any_of(other.entries, is_same));
         });
}

std::pair<Agreement, std::optional<RankPair>> search_ranks(
    const RoundPair& pair, SnapshotRole role,
    const std::function<bool(size_t run, const Process&, const SnapshotEntry&)>& is_end) {
  if (pair.first.is_compiled || pair.second.is_compiled || !split_alike(pair.first, pair.second)) return {};
  for (size_t index = 0; index < pair.first.ranks.size(); ++index) {
    RankPair both{{&pair.first.ranks[index], &pair.second.ranks[index]}};
    for (const size_t run : {0U, 1U}) {
      const RankValues& own = *both.ranks.at(run);
      both.partings.at(run) =
          find_parting(own, role, values_of(*both.ranks.at(1 - run), role), op_tolerance(pair),
                       [&](const SnapshotEntry& entry) { return is_end(run, *own.process, entry); });
    }
    if (!std::ranges::all_of(both.partings, &Parting::has_ends)) return {};
    if (std::ranges::any_of(both.partings, &Parting::differs)) return {Agreement::Other, both};
  }
  return {Agreement::Same, std::nullopt};
}

}  // namespace gradblame::compare
