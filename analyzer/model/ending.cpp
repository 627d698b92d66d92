#include "analyzer/model/ending.h"

#include <fmt/core.h>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

const Failure* thread_failure(const Process& process) {
  const auto found = std::ranges::find_if(process.failures, [](const Failure& each) { return each.ended_thread; });
  return found == process.failures.end() ? nullptr : &*found;
}

std::string placed(std::string_view lead, const Site& site) {
  return site.location() != nullptr ? fmt::format("{} {}", lead, site.brief()) : "";
}

std::string told(const Process& process, const Failure& failure) {
  return first_sentence(failure.message) + placed(", at", process.site(failure.stack));
}

}  // namespace

Ending ending_of(const Process& process) {
  if (const Failure* failure = process.fatal_failure())
    return failure->is_interrupt() ? Ending::Interrupted : Ending::Raised;
  if (thread_failure(process) != nullptr) return Ending::ThreadRaised;
  if (process.exited) return process.exit_status == 0 ? Ending::Finished : Ending::BadStatus;
  if (process.life == Life::Unknown) return Ending::Unknown;
  return process.life == Life::Running ? Ending::Running : Ending::Killed;
}

std::string ending_phrase(const Process& process) {
  const Ending ending = ending_of(process);
  if (ending == Ending::Finished) return "finished";
  const Ordinal last = process.last_event_with_stack();
  const std::string last_seen =
      placed(last == process.last_failed_op ? ", after an op failed at" : ", last seen at", process.site_of(last));
  switch (ending) {
    case Ending::Raised:
      return "raised " + told(process, *process.fatal_failure());
    case Ending::Interrupted:
      return "was interrupted" + placed(" at", process.site(process.fatal_failure()->stack));
    case Ending::ThreadRaised:
      return "lost a training thread to " + told(process, *thread_failure(process));
    case Ending::BadStatus:
      return fmt::format("exited with status {}{}", process.exit_status, last_seen);
    case Ending::Killed:
      return "was killed or crashed" + last_seen;
    case Ending::Running:
      return "had not ended yet" + last_seen;
    default:
      return "was killed, or is still running on another machine" + last_seen;
  }
}

}  // namespace gradblame
