#include "analyzer/advice/faults/lost_rank.h"

#include <fmt/core.h>

#include "analyzer/text/wording.h"

namespace gradblame {

Finding describe(const Process& process, const LostRank& fault) {
  const PeerErrors& peers = fault.peer_errors;
  Finding finding{.kind = FindingKind::RankLost,
                  .context = peers.ranks.empty()
                                 ? "The other ranks were left waiting for it."
                                 : fmt::format("The errors on {} are the consequence.", rank_phrase(peers.ranks)),
                  .step = fault.reason == LostRank::Reason::NoTrace ? 0 : process.step_count + 1,
                  .blocks_ranks = true};
  const auto last_seen = [&] { return process.site_of(process.last_event_with_stack()); };
  const std::string read_logs =
      fmt::format("look in the launcher's log for its signal, and in `dmesg` on {} for the out-of-memory killer",
                  process.trace.property("host"));
  switch (fault.reason) {
    case LostRank::Reason::Raised:
      finding.message = fmt::format("a rank raised {}", first_sentence(fault.failure.message));
      finding.cause = {CauseKind::Exception, "It was raised here", process.site(fault.failure.stack)};
      finding.fixes = {"mend this error first; the other ranks' errors will go with it"};
      break;
    case LostRank::Reason::OutOfMemory:
      finding.message = "a rank ran out of memory";
      finding.cause = {CauseKind::OutOfMemory, "It was raised here", process.site(fault.failure.stack)};
      finding.fixes = {"lower this rank's memory use: smaller or evenly sized batches, or checkpointing"};
      break;
    case LostRank::Reason::Vanished:
      finding.message =
          fmt::format("rank {} {}", process.rank, process.life == Life::Ended ? "was killed" : "stopped answering");
      finding.cause = {
          CauseKind::Killed,
          "It ended without an exception: by a signal, a crash in native code or the system's out-of-memory killer"};
      finding.story = {{Role::Ended, "It was last seen here", last_seen()}};
      finding.fixes = {read_logs};
      break;
    case LostRank::Reason::AwaitedInVain:
      finding.message =
          fmt::format("rank {} was killed or stalled before a call that the others enqueued", process.rank);
      finding.cause = {CauseKind::Killed, "It raised nothing, and was last seen here", last_seen()};
      finding.fixes = {read_logs,
                       "if another rank's log has the watchdog's time-out, this rank was stuck after that line"};
      break;
    case LostRank::Reason::NoTrace:
      finding.message = fmt::format("{} left no trace", rank_phrase(fault.without_trace));
      finding.ranks = fault.without_trace;
      finding.cause = {
          CauseKind::NoTrace, "It never started, ran without gradblame, or wrote to another folder", {}, finding.ranks};
      finding.fixes = {
          "read that rank's own log; if it has a folder of its own, give `gradblame report` all the folders"};
      break;
  }
  if (peers.first != nullptr)
    finding.story.push_back(
        {Role::Failed, fmt::format("Rank {} then failed here", peers.first->rank), peers.first->site(peers.first_at)});
  return finding;
}

}  // namespace gradblame
