// A rank died or raised an error of its own, and what the others report is only the consequence.
#include <algorithm>
#include <set>

#include "analyzer/advice/faults/lost_rank.h"
#include "analyzer/collectives/waits.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// Also a backward's error: the launcher may end the process before it can say that nothing caught it.
std::optional<Failure> last_failure(const Process& process) {
  if (process.fatal_failure() != nullptr) return *process.fatal_failure();
  if (process.exited || process.backwards.empty() || !process.backwards.back().failed()) return std::nullopt;
  return Failure{process.backwards.back().end, process.backwards.back().stack, process.backwards.back().error};
}

// Of a rank on another machine only its peers' errors can show that.
bool vanished(const Process& process, bool peers_failed) {
  const bool is_gone = process.life == Life::Ended || (process.life == Life::Unknown && peers_failed);
  return !process.exited && is_gone && process.trace.cut_short().empty() && !last_failure(process);
}

// Under NCCL the others raise nothing: they wait until the launcher or the watchdog ends them too. The lost rank is
// then one that lacks a call which they enqueued. In a job that was cancelled, some rank is behind by chance.
std::set<const Process*> awaited_in_vain(const Job& job) {
  if (!job.command_end || !job.command_end->failed() || job.command_end->was_told_to_end) return {};
  const std::vector<Channel> channels = channels_of(job);
  const std::vector<Mismatch> stops = first_stops(channels);
  const Waits waits(stops);
  std::set<const Process*> awaited;
  for (const Mismatch& stop : stops) {
    const auto is_enqueued = [&](const Lane& lane) {
      const Collective* call = lane.call_number(stop.number);
      return call != nullptr && (call->flags & flag::kInOrder) != 0;
    };
    if (std::ranges::none_of(stop.channel->lanes, is_enqueued)) continue;
    for (const Lane& lane : stop.channel->lanes) {
      if (waits.pending_call(*lane.process) == nullptr && vanished(*lane.process, false)) awaited.insert(lane.process);
    }
  }
  return awaited;
}

bool has_fallen_behind(const Job& job, const Process& process) {
  return std::ranges::any_of(job.processes,
                             [&](const auto& other) { return other->collectives.size() > process.collectives.size(); });
}

// The launcher ends the survivors too, so a rank without a last word is the lost one only if it fell behind.
std::vector<const Process*> vanished_first(const Job& job, bool peers_failed) {
  const auto is_running = [](const auto& process) { return process->life == Life::Running; };
  if (!peers_failed && std::ranges::none_of(job.processes, is_running)) return {};
  std::vector<const Process*> gone;
  for (const auto& process : job.processes) {
    if (vanished(*process, peers_failed)) gone.push_back(process.get());
  }
  if (gone.size() > 1 || !peers_failed)
    std::erase_if(gone, [&](const Process* process) { return !has_fallen_behind(job, *process); });
  return gone;
}

}  // namespace

template <>
RuleResult check<FindingKind::RankLost>(const Job& job) {
  using enum LostRank::Reason;
  RuleResult result;
  if (job.world_size() < 2) return result;
  PeerErrors peer_errors;
  std::vector<std::pair<const Process*, Failure>> own_errors;
  bool has_failures = false;
  for (const auto& process : job.processes) {
    const std::optional<Failure> failure = last_failure(*process);
    has_failures = has_failures || failure.has_value();
    if (!failure || failure->is_interrupt()) continue;
    if (!is_about_a_peer(failure->message)) {
      own_errors.emplace_back(process.get(), *failure);
      continue;
    }
    if (peer_errors.ranks.empty()) peer_errors = {.first = process.get(), .first_at = failure->stack};
    peer_errors.ranks.push_back(process->rank);
  }
  // When every rank raises, the error speaks for itself.
  if (own_errors.size() == job.processes.size()) return result;
  const auto add = [&](const Process& process, const LostRank& fault) {
    result.add(process, describe(process, fault), {.stop_by_step = kAnyStep});
  };
  const bool peers_failed = !peer_errors.ranks.empty();
  const auto is_behind = [&](const auto& process) { return has_fallen_behind(job, *process); };
  if (own_errors.empty()) {
    for (const Process* process : vanished_first(job, peers_failed)) add(*process, {Vanished, peer_errors});
  } else if (peers_failed || std::ranges::any_of(job.processes, is_behind)) {
    for (const auto& [process, failure] : own_errors)
      add(*process, {tells_of(failure.message, TorchError::OutOfMemory) ? OutOfMemory : Raised, peer_errors, failure});
  }
  if (!result.faults.empty()) return result;
  if (!has_failures) {
    for (const Process* process : awaited_in_vain(job)) add(*process, {AwaitedInVain, peer_errors});
  } else if (peers_failed && !job.is_whole()) {
    add(*job.processes[0], {.reason = NoTrace, .peer_errors = peer_errors, .without_trace = job.missing_ranks()});
  }
  return result;
}

}  // namespace gradblame
