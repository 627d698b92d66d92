// A backward raised an error that no other kind of finding explains. Its traceback ends at the call of backward, so it
// is told with the forward line of the node that raised it.
#include "analyzer/advice/faults/failed_backward.h"

#include "analyzer/causes/rebinding.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/ending.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

// The launcher may end a rank before it can say that nothing caught the error.
bool has_ended_in_backward(const Process& process) {
  if (process.backwards.empty() || !process.backwards.back().failed()) return false;
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr) return ending_of(process) != Ending::Finished && ending_of(process) != Ending::Running;
  return !failure->is_interrupt() && contains(failure->message, first_sentence(process.backwards.back().error));
}

FailedBackwardFault examine_failure(const Process& process) {
  const Backward& backward = process.backwards.back();
  FailedBackwardFault fault{.op = process.trace.event_at(backward.failed_op), .ordinal = backward.failed_op};
  while (fault.op && fault.op->kind == Kind::Op && fault.op->other != 0 && fault.op->other < fault.ordinal) {
    fault.ordinal -= fault.op->other;
    fault.op = process.trace.event_at(fault.ordinal);
    fault.is_second_derivative = true;
  }
  if (const Failure* failure = process.fatal_failure();
      failure != nullptr && process.code.native() == nullptr &&
      process.code.has_frame(process.code.location(failure->stack), FrameRole::Engine))
    fault.raised_at = failure->stack;
  if (fault.op && fault.op->kind == Kind::Op && tells_of(backward.error, TorchError::UnfitGradient))
    fault.rebound_at = last_assignment_to_data(process, process.list(backward.behind_failure), backward.begin).stack;
  return fault;
}

}  // namespace

template <>
RuleResult check<FindingKind::FailedBackward>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    if (!has_ended_in_backward(*process)) continue;
    const std::string_view error = process->backwards.back().error;
    if (is_about_a_peer(error) || tells_of(error, TorchError::OutOfMemory)) continue;
    if (std::optional<Finding> finding = describe(*process, examine_failure(*process)))
      result.add(*process, std::move(*finding), {.stop_by_step = kAnyStep});
  }
  return result;
}

}  // namespace gradblame
