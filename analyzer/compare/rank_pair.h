// One rank of each run, and the values at which they part.
#pragma once

#include "analyzer/compare/stages.h"
#include "analyzer/compare/value_matching.h"

namespace gradblame::compare {

struct RankPair {
  std::array<const RankValues*, 2> ranks;
  std::array<Parting, 2> partings{};

  Event op(size_t run) const;  // At which it parts.
  std::string_view name_of_op(size_t run, Ordinal op) const;
  ValueDifference::Place place(size_t run, std::string label) const;
};

double op_tolerance(const RoundPair& pair);

// The first rank on which the runs part.
std::pair<Agreement, std::optional<RankPair>> search_ranks(
    const RoundPair& pair, SnapshotRole role,
    const std::function<bool(size_t run, const Process&, const SnapshotEntry&)>& is_end);

}  // namespace gradblame::compare
