#include "analyzer/advice/faults/input_not_reached.h"

#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

struct InputWording {
  const Job& job;
  const Process& process;
  const InputNotReachedFault& fault;
  const Site call = process.site(fault.call);

  static constexpr const char *kUntracked = "does not require grad", *kUnreached = "the output does not depend on",
                              *kStopped = "PyTorch stopped there.";

  Finding about(const char* what, Cause cause, std::vector<std::string> fixes) const {
    return {.kind = FindingKind::InputNotReached,
            .message = fmt::format("the call at {} asks for the gradient of a tensor that {}", call.brief(), what),
            .context = kStopped,
            .step = process.backwards[fault.backward].step,
            .cause = std::move(cause),
            .fixes = std::move(fixes),
            .focus = {.backward = fault.backward}};
  }

  Finding operator()(const InputNotReachedFault::Untracked&) const {
    return about(kUntracked, {CauseKind::RequiresGradOff, "This is the call", call},
                 {"call requires_grad_() on the input before the forward"});
  }

  Finding operator()(const InputNotReachedFault::Frozen& frozen) const {
    Finding finding = about(kUntracked, {CauseKind::RequiresGradOff, "This asks about frozen parameters too", call},
                            {"pass it only the parameters that require grad"});
    finding.parameters = process.names(frozen.parameters);
    if (frozen.freeze) finding.story = {{Role::Frozen, "Some are frozen here", process.site(frozen.freeze->stack)}};
    return finding;
  }

  Finding operator()(const InputNotReachedFault::TrackedTooLate& late) const {
    return about(kUnreached,
                 {CauseKind::MadeLeaf, "It is made to require grad here, after the output was computed from it",
                  process.site(late.switched_at)},
                 {fmt::format("do this before the forward at {}", process.site(late.read_at).brief())});
  }

  Finding operator()(const Cut& cut) const {
    Finding finding = about(kUnreached, cut.cause, mends(process, {.cut = cut, .reaches_loss = true}));
    finding.story = cut.story;
    return finding;
  }

  Finding operator()(const InputNotReachedFault::Derived& derived) const {
    return about(
        kUnreached,
        {CauseKind::FreshTensor,
         fmt::format("`{}` makes a new tensor here, and the output was not computed from that", derived.maker.name),
         process.site(derived.maker.stack)},
        {"ask about the tensor that went into the forward, and slice or cast the gradient instead",
         "or make this tensor first, and compute the output from it"});
  }

  Finding operator()(const InputNotReachedFault::Unused& unused) const {
    return about(
        kUnreached, {unused.is_read ? CauseKind::OutputDropped : CauseKind::NeverCalled, "This is the call", call},
        {"compute the output from this input", say(process, "if it rightly plays no part, pass allow_unused{on}")});
  }

  Finding operator()(const LostGradient& lost) const {
    Finding finding = finding_from(job, process, fault.backward, FindingKind::InputNotReached, lost);
    finding.message = fmt::format("the call at {} asks for the gradient of {}, which {}", call.brief(),
                                  subject_of(job, finding.parameters), kUnreached);
    finding.context = kStopped;
    finding.fixes = mends(process, lost);
    finding.fixes.push_back(
        say(process, "if they rightly play no part, leave them out of the call, or pass allow_unused{on}"));
    return finding;
  }
};

}  // namespace

Finding describe(const Job& job, const Process& process, const InputNotReachedFault& fault) {
  return std::visit(InputWording{job, process, fault}, fault.input);
}

}  // namespace gradblame
