// A rank died or raised an error of its own, and what the others report is only the consequence.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/collectives/waits.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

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

Finding raised(const Process& process, const Failure& failure) {
  const bool out_of_memory = tells_of(failure.message, TorchError::OutOfMemory);
  return {.kind = FindingKind::RankLost,
          .message = out_of_memory ? "a rank ran out of memory"
                                   : fmt::format("a rank raised {}", first_sentence(failure.message)),
          .step = process.step_count + 1,
          .cause = {out_of_memory ? CauseKind::OutOfMemory : CauseKind::Exception, "It was raised here",
                    process.site(failure.stack)},
          .fixes = {out_of_memory ? "lower this rank's memory use: smaller or evenly sized batches, or checkpointing"
                                  : "mend this error first; the other ranks' errors will go with it"}};
}

Finding killed(const Process& process) {
  return {
      .kind = FindingKind::RankLost,
      .message =
          fmt::format("rank {} {}", process.rank, process.life == Life::Ended ? "was killed" : "stopped answering"),
      .step = process.step_count + 1,
      .cause =
          {CauseKind::Killed,
           "It ended without an exception: by a signal, a crash in native code or the system's out-of-memory killer"},
      .story = {{Role::Ended, "It was last seen here", process.site_of(process.last_event_with_stack())}},
      .fixes = {
          fmt::format("look in the launcher's log for its signal, and in `dmesg` on {} for the out-of-memory killer",
                      process.trace.property("host"))}};
}

// Under NCCL the others raise nothing: they wait until the launcher or the watchdog ends them too. The lost rank is
// then one that lacks a call which they enqueued. In a job that was cancelled, some rank is behind by chance.
std::set<const Process*> awaited_in_vain(const Job& job) {
  if (!job.command_end || !job.command_end->failed() || job.command_end->was_told_to_end) return {};
  const std::vector<Channel> channels = channels_of(job);
  std::vector<Mismatch> stops;
  for (const Channel& channel : channels) {
    if (const std::optional<Mismatch> stop = first_stop(channel)) stops.push_back(*stop);
  }
  const Waits waits(stops);
  std::set<const Process*> awaited;
  for (const Mismatch& stop : stops) {
    const auto is_enqueued = [&](const Lane& lane) {
      return lane.call_number(stop.number) != nullptr && (lane.call_number(stop.number)->flags & flag::kInOrder) != 0;
    };
    if (std::ranges::none_of(stop.channel->lanes, is_enqueued)) continue;
    for (const Lane& lane : stop.channel->lanes) {
      if (waits.pending_call(*lane.process) == nullptr && vanished(*lane.process, false)) awaited.insert(lane.process);
    }
  }
  return awaited;
}

}  // namespace

template <>
RuleResult check<FindingKind::RankLost>(const Job& job) {
  RuleResult result;
  if (job.world_size() < 2) return result;
  std::vector<int> peer_errors, own_errors;
  std::vector<Evidence> consequences;
  size_t most_calls = 0;
  for (const auto& process : job.processes) {
    most_calls = std::max(most_calls, process->collectives.size());
    const std::optional<Failure> failure = last_failure(*process);
    if (!failure || failure->is_interrupt()) continue;
    (is_about_a_peer(failure->message) ? peer_errors : own_errors).push_back(process->rank);
    if (peer_errors.size() == 1 && consequences.empty())
      consequences.push_back(
          {Role::Failed, fmt::format("Rank {} then failed here", process->rank), process->site(failure->stack)});
  }
  // When every rank raises, the error speaks for itself.
  const auto is_survivor = [&](const auto& process) {
    return process->life == Life::Running || process->collectives.size() == most_calls;
  };
  if (own_errors.size() == job.processes.size()) return result;
  const auto tell = [&](const Process& process, Finding finding) {
    finding.context = peer_errors.empty()
                          ? "The other ranks were left waiting for it."
                          : fmt::format("The errors on {} are the consequence.", rank_phrase(peer_errors));
    finding.blocks_ranks = true;
    finding.story.insert(finding.story.end(), consequences.begin(), consequences.end());
    result.add(process, std::move(finding), {.stop_by_step = kAnyStep});
  };
  const bool anyone_waits =
      !peer_errors.empty() || !std::all_of(job.processes.begin(), job.processes.end(),
                                           [&](const auto& each) { return each->collectives.size() == most_calls; });
  for (const auto& process : job.processes) {
    const std::optional<Failure> failure = last_failure(*process);
    if (failure && anyone_waits && std::find(own_errors.begin(), own_errors.end(), process->rank) != own_errors.end())
      tell(*process, raised(*process, *failure));
  }
  // The launcher ends the survivors too, so a rank without a last word is the lost one only if it fell behind.
  const bool some_live = std::any_of(job.processes.begin(), job.processes.end(),
                                     [](const auto& each) { return each->life == Life::Running; });
  const auto vanished_count = std::count_if(job.processes.begin(), job.processes.end(),
                                            [&](const auto& each) { return vanished(*each, !peer_errors.empty()); });
  for (const auto& process : job.processes) {
    if (own_errors.empty() && vanished(*process, !peer_errors.empty()) && (!peer_errors.empty() || some_live) &&
        (!is_survivor(process) || (vanished_count == 1 && !peer_errors.empty())))
      tell(*process, killed(*process));
  }
  const bool has_failures =
      std::ranges::any_of(job.processes, [](const auto& each) { return last_failure(*each).has_value(); });
  for (const Process* process :
       !result.faults.empty() || has_failures ? std::set<const Process*>() : awaited_in_vain(job)) {
    Finding finding = killed(*process);
    finding.message =
        fmt::format("rank {} was killed or stalled before a call that the others enqueued", process->rank);
    finding.cause.site = std::exchange(finding.story, {})[0].site;
    finding.cause.label = "It raised nothing, and was last seen here";
    finding.fixes.emplace_back(
        "if another rank's log has the watchdog's time-out, this rank was stuck after that line");
    tell(*process, std::move(finding));
  }
  if (!result.faults.empty() || peer_errors.empty() || static_cast<int>(job.processes.size()) >= job.world_size())
    return result;
  const std::vector<int> missing = job.missing_ranks();
  tell(*job.processes[0],
       {.kind = FindingKind::RankLost,
        .message = fmt::format("{} left no trace", rank_phrase(missing)),
        .ranks = missing,
        .cause =
            {CauseKind::NoTrace, "It never started, ran without gradblame, or wrote to another folder", {}, missing},
        .fixes = {"read that rank's own log; if it has a folder of its own, give `gradblame report` all the folders"}});
  return result;
}

}  // namespace gradblame
