// The ranks' collectives do not pair up, or pair up over different steps, parameters or buffers.
#include <algorithm>

#include "analyzer/collectives/skipped_steps.h"
#include "analyzer/rules/ranks/fixed_apart.h"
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
  const std::vector<Mismatch> stops = first_stops(channels);
  const Waits waits(stops);
  return std::any_of(stops.begin(), stops.end(), [&](const Mismatch& stop) { return waits.proves(stop); });
}

void note_aftermath(const Job& job, const std::vector<Channel>& channels, MismatchedCalls& fault) {
  using enum divergence::Aftermath;
  const bool is_crossed = fault.mismatch.type == Mismatch::Type::Crossed;
  const auto is_running = [](const auto& process) { return process->life == Life::Running; };
  const auto is_enqueued = [](const RankGroup& group) {
    return group.call != nullptr && (group.call->flags & flag::kInOrder) != 0;
  };
  const auto raised =
      std::ranges::find_if(job.processes, [](const auto& each) { return each->fatal_failure() != nullptr; });
  if (is_crossed && stops_later(channels)) {
    fault.aftermath = MixedThenStuck;
  } else if (!is_crossed && std::ranges::any_of(job.processes, is_running)) {
    fault.aftermath = StillRunning;
  } else if (raised != job.processes.end()) {
    fault.aftermath = Raised;
    fault.raised_by = raised->get();
  } else {
    fault.aftermath = is_crossed ? Mixed : std::ranges::any_of(fault.groups, is_enqueued) ? DevicesWait : Stuck;
  }
}

// Ranks that pair a wrapper's call after different numbers of forwards have dropped different steps.
void check_crossed_steps(const Channel& channel, RuleResult& result) {
  const Lane& first = channel.lanes[0];
  for (size_t index = 0; index < first.calls.size() && !first.process->has_gaps; ++index) {
    index = channel.next_new(index);
    const Collective own = first.call_at(index);
    if (own.purpose == 0) continue;
    for (const Lane& other : std::span(channel.lanes).subspan(1)) {
      if (other.process->has_gaps || index >= other.calls.size()) continue;
      const Collective call = other.call_at(index);
      if (call.purpose == 0 || call.forwards == own.forwards) continue;
      const bool first_skips = own.forwards > call.forwards;
      const Lane &skipper = first_skips ? first : other, &caller = first_skips ? other : first;
      const std::optional<Skip> skip = find_earlier_skip(caller, skipper, index + 1);
      if (!skip || skip->branch.guard->type != Guard::Type::Jump) return;
      const CrossedSteps fault{{skip->branch, {skipper.process->rank}}, call.step};
      return result.add(*skipper.process, describe(fault), {.stop_by_step = kAnyStep});
    }
  }
}

RuleResult find_unpaired_calls(const Job& job) {
  RuleResult result{.covered = {"collectives"}};
  if (const std::optional<ModelMismatch> fault = find_model_mismatch(job)) {
    result.add(*fault->owner, describe(job, *fault), {.stop_by_step = 0});
    return result;
  }
  const std::vector<Channel> channels = channels_of(job);
  std::vector<Mismatch> mismatches;
  for (const Channel& channel : channels) {
    if (const std::optional<Mismatch> mismatch = first_mismatch(channel)) mismatches.push_back(*mismatch);
  }
  // Of two channels that wait for each other, the smaller says more: its members ran nearly the same lines.
  std::ranges::stable_sort(mismatches, {}, [](const Mismatch& each) {
    return std::tuple(step_of(each), each.type, each.channel->size, !each.channel->is_point_to_point);
  });
  const Waits waits(mismatches);
  for (const Mismatch& mismatch : mismatches) {
    if (!waits.proves(mismatch)) continue;
    std::optional<MismatchedCalls> fault = explain_mismatch(job, mismatch, waits);
    if (!fault) continue;
    note_aftermath(job, channels, *fault);
    result.add(*mismatch.channel->lanes[0].process, describe(*fault), {.stop_by_step = step_of(mismatch)});
    return result;
  }
  if (const std::vector<StuckCall> stuck = find_device_deadlock(job, channels); !stuck.empty()) {
    const DeviceDeadlock fault{stuck, is_send_or_receive(*stuck.back().process, *stuck.back().call)};
    result.add(*stuck[0].process, describe(fault), {.stop_by_step = stuck[0].call->step});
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
  if (job.hides_training() || std::ranges::any_of(result.faults, is_error)) return result;
  result.add_all(find_replicas_apart(job));
  if (result.faults.empty()) result.add_all(find_fixed_apart(job));
  return result;
}

}  // namespace gradblame
