#include "analyzer/collectives/rank_groups.h"

#include <algorithm>
#include <set>

namespace gradblame {
namespace {

// What the call carries, with the calls that directly follow it from the same line in the same step.
std::set<std::string> carried_in_a_row(const RankGroup& group) {
  std::set<std::string> carried;
  const Lane& lane = *group.lane;
  const size_t own = lane.calls_before(group.call->ordinal);
  if (own == lane.calls.size() || lane.call_at(own).ordinal != group.call->ordinal) return carried;
  for (size_t place = own; place < lane.calls.size(); ++place) {
    const Collective call = lane.call_at(place);
    if (call.stack != group.call->stack || call.step != group.call->step) break;
    for (std::string& name : group.process().names(group.process().list(call.payload))) carried.insert(std::move(name));
    if (group.call->purpose != 0) break;  // A wrapper's calls all come from the line of the backward.
  }
  return carried;
}

}  // namespace

std::vector<RankGroup> rank_groups_at(const Channel& channel, uint64_t number, const Waits& waits) {
  std::vector<RankGroup> groups;
  std::map<std::string, size_t> by_conduct;
  for (const Lane& lane : channel.lanes) {
    // A rank without an answer on this channel may be stuck on another.
    const Collective* call = number < lane.count() ? lane.call_number(number) : waits.pending_call(*lane.process);
    const std::string conduct =
        call == nullptr ? "" : signature_of(*lane.process, *call) + lane.process->code.line_key(call->stack);
    const auto [known, is_new] = by_conduct.try_emplace(conduct, groups.size());
    if (is_new) groups.push_back({&lane, call});
    groups[known->second].ranks.push_back(lane.process->rank);
  }
  std::stable_sort(groups.begin(), groups.end(), [](const RankGroup& left, const RankGroup& right) {
    return left.ranks.size() > right.ranks.size();
  });
  return groups;
}

uint64_t first_of_different_lines(const Lane& one, const Lane& other, uint64_t number) {
  for (; number > 0; --number) {
    const Collective *left = one.call_number(number - 1), *right = other.call_number(number - 1);
    if (left == nullptr || right == nullptr ||
        one.process->code.line_key(left->stack) == other.process->code.line_key(right->stack))
      break;
    if (left->bytes == 0 || left->peer >= 0) break;  // Barriers and rooted calls are often written once for each side.
  }
  return number;
}

bool made_call_before(const RankGroup& skipper, const RankGroup& runner) {
  if (runner.call == nullptr) return false;
  const std::string key = runner.process().code.line_key(runner.call->stack);
  std::set<StackId> seen;
  return std::ranges::any_of(skipper.lane->calls.representatives(), [&](const LaneCall& each) {
    const Collective call = skipper.process().collectives[each.index];
    return (skipper.call == nullptr || call.ordinal < skipper.call->ordinal) && seen.insert(call.stack).second &&
           skipper.process().code.line_key(call.stack) == key;
  });
}

std::vector<std::string> parameters_in_dispute(const RankGroup& runner, const RankGroup& skipper, bool same_line) {
  if (skipper.call == nullptr || runner.call->payload == 0 || skipper.call->payload == 0) return {};
  const auto carried = [](const RankGroup& group) {
    return group.process().names(group.process().list(group.call->payload));
  };
  if (!same_line) return carried(runner);
  const auto difference = [](const std::set<std::string>& left, const std::set<std::string>& right) {
    std::vector<std::string> disputed;
    std::set_symmetric_difference(left.begin(), left.end(), right.begin(), right.end(), std::back_inserter(disputed));
    return disputed;
  };
  const std::vector<std::string> ours = carried(runner), theirs = carried(skipper);
  const std::vector<std::string> in_this_call = difference({ours.begin(), ours.end()}, {theirs.begin(), theirs.end()});
  const std::vector<std::string> in_all = difference(carried_in_a_row(runner), carried_in_a_row(skipper));
  return in_this_call.empty() || in_all.empty() ? in_this_call : in_all;
}

}  // namespace gradblame
