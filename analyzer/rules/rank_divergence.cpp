// The ranks' collectives do not pair up, or pair up over different steps, parameters or buffers.
#include <algorithm>

#include "analyzer/collectives/skipped_steps.h"
#include "analyzer/rules/ranks/mismatched_calls.h"
#include "analyzer/rules/ranks/model_mismatch.h"
#include "analyzer/rules/ranks/replicas_apart.h"

namespace gradblame {
namespace {

uint64_t step_of(const Mismatch& mismatch) {
  for (const Lane& lane : mismatch.channel->lanes) {
    if (const Collective* call = lane.call_number(mismatch.number)) return call->step;
  }
  return 0;
}

bool stops_later(const std::vector<Channel>& channels) {
  std::vector<Mismatch> stops;
  for (const Channel& channel : channels) {
    if (const std::optional<Mismatch> stop = first_stop(channel)) stops.push_back(*stop);
  }
  const Waits waits(stops);
  return std::any_of(stops.begin(), stops.end(), [&](const Mismatch& stop) { return waits.proves(stop); });
}

// Each rank dropped as many steps as the others, so the job ended well, but different ones.
void check_crossed_steps(const Channel& channel, RuleResult& result) {
  const Lane& first = channel.lanes[0];
  for (size_t index = 0; index < first.calls.size() && !first.process->has_gaps; ++index) {
    for (size_t other = 1; first.calls[index]->purpose != 0 && other < channel.lanes.size(); ++other) {
      const Collective* call = channel.lanes[other].call_number(index);
      if (call == nullptr || call->purpose == 0 || call->forwards == first.calls[index]->forwards ||
          channel.lanes[other].process->has_gaps)
        continue;
      const bool first_skips = first.calls[index]->forwards > call->forwards;
      const Lane &skipper = first_skips ? first : channel.lanes[other],
                 &taker = first_skips ? channel.lanes[other] : first;
      const std::optional<Skip> skip = find_earlier_skip(taker, skipper, index + 1);
      if (!skip || skip->branch.guard->type != Guard::Type::Jump) return;
      Finding finding{.kind = FindingKind::RankDivergence,
                      .severity = Severity::Warning,
                      .context =
                          "Its gradients were then averaged with those of another step. The job ended only because the "
                          "others left out as many.",
                      .step = call->step};
      blame_skip(finding, skip->branch, {skipper.process->rank});
      return result.add(*skipper.process, std::move(finding), {.stop_by_step = kAnyStep});
    }
  }
}

RuleResult find_unpaired_calls(const Job& job) {
  RuleResult result{.covered = {"collectives"}};
  if (std::optional<Finding> finding = find_model_mismatch(job)) {
    result.add(*job.processes[finding->focus.process], *finding, {.stop_by_step = 0});
    return result;
  }
  const std::vector<Channel> channels = channels_of(job);
  std::vector<Mismatch> mismatches;
  for (const Channel& channel : channels) {
    if (const std::optional<Mismatch> mismatch = first_mismatch(channel)) mismatches.push_back(*mismatch);
  }
  // Of two channels that wait for each other, the smaller says more: its members ran nearly the same lines.
  std::stable_sort(mismatches.begin(), mismatches.end(), [](const Mismatch& left, const Mismatch& right) {
    return std::tuple(step_of(left), left.type, left.channel->size, !left.channel->is_point_to_point) <
           std::tuple(step_of(right), right.type, right.channel->size, !right.channel->is_point_to_point);
  });
  const Waits waits(mismatches);
  for (const Mismatch& mismatch : mismatches) {
    if (!waits.proves(mismatch)) continue;
    std::optional<Finding> finding = explain_mismatch(job, mismatch, waits);
    if (!finding) continue;
    if (mismatch.type == Mismatch::Type::Crossed && stops_later(channels)) {
      finding->context = "The sizes happen to match, so the values are mixed. A later call then finds no partner.";
      finding->blocks_ranks = true;
    }
    result.add(*mismatch.channel->lanes[0].process, *finding, {.stop_by_step = step_of(mismatch)});
    return result;
  }
  if (const std::vector<StuckCall> stuck = find_device_deadlock(job, channels); !stuck.empty()) {
    result.add(*stuck[0].process, explain_deadlock(stuck), {.stop_by_step = stuck[0].call->step});
  } else if (mismatches.empty()) {
    for (const Channel& channel : channels) check_crossed_steps(channel, result);
  }
  return result;
}

}  // namespace

template <>
RuleResult check<FindingKind::RankDivergence>(const Job& job) {
  if (job.processes.size() < 2) return {};
  RuleResult result = find_unpaired_calls(job);
  const auto is_error = [](const Fault& each) { return each.finding.severity == Severity::Error; };
  if (!job.hides_training() && std::ranges::none_of(result.faults, is_error)) result.add_all(find_replicas_apart(job));
  return result;
}

}  // namespace gradblame
