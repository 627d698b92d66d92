#include "analyzer/advice/faults/failed_backward.h"

#include <fmt/core.h>

#include "analyzer/advice/frameworks.h"
#include "analyzer/advice/remedies.h"
#include "analyzer/lore/errors.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

void blame_missing_derivative(const Process& process, const FailedBackwardFault& fault, const std::string& op,
                              Finding& finding) {
  finding.cause.kind = CauseKind::NonDifferentiableOp;
  finding.cause.label = fmt::format("`{}` has no {}derivative", op, fault.is_second_derivative ? "second " : "");
  const std::string twin(ops::tracked_twin_of(op));
  finding.fixes = {fix_for(process, {.remedy = twin.empty() ? Remedy::UseOpWithDerivative : Remedy::UseTrackedTwin,
                                     .function = twin}),
                   "or, if no gradient need pass through it, give it a .detach() of its input"};
  if (ops::has(op, ops::ChoosesKernel) && process.code.native() == nullptr) {
    finding.fixes = {
        "run it under `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`, whose "
        "kernel has every derivative"};
    finding.is_mended_by_caller = true;
  }
}

void blame_node(const Process& process, const FailedBackwardFault& fault, std::string_view error, Finding& finding) {
  const std::string op(short_op_name(process.trace.text(fault.op->name)));
  const auto tell = [&](CauseKind kind, const char* label, const char* fix) {
    finding.cause.kind = kind;
    finding.cause.label = say(process, label, {op});
    finding.fixes = {say(process, fix, {op})};
  };
  finding.cause.site = process.site(fault.op->stack);
  const bool is_function = fault.op->kind == Kind::Function && !ops::has(op, ops::CompiledRegion);
  using enum TorchError;
  if (tells_of(error, NoDerivative)) {
    blame_missing_derivative(process, fault, op, finding);
  } else if (tells_of(error, ReentrantUnderGrad)) {
    tell(CauseKind::ReentrantCheckpoint, "This checkpoint is reentrant, and works only under a plain backward()", "");
    finding.fixes = {non_reentrant_setting(finding.cause.site)};
  } else if (tells_of(error, ReentrantWithoutOutput)) {
    tell(CauseKind::ReentrantCheckpoint, "When this checkpoint ran again, nothing that it returned required grad",
         "if it is meant to learn, look for a detach, a no_grad or a freeze inside it; if not, call it without a "
         "checkpoint");
  } else if (tells_of(error, NoBackward)) {
    tell(CauseKind::CustomFunction, "`{0}` is applied here, and has no backward", "give {0} a static method backward");
  } else if (is_function && tells_of(error, MiscountedGradients)) {
    tell(CauseKind::CustomFunction, "`{0}` is applied here, and its backward's results do not match these arguments",
         "return one value from {0}{member}backward for each argument, in their order: {None} for one that is no "
         "tensor");
  } else if (is_function && tells_of(error, UnfitGradient)) {
    tell(CauseKind::CustomFunction, "`{0}` is applied here, and its backward returns a gradient that does not fit",
         "return each gradient from {0}{member}backward with the shape and device of its argument");
  } else {
    tell(CauseKind::Exception, "It was raised by the derivative of `{0}`, which ran here",
         "check the types, devices and shapes of this call's operands against the message");
  }
}

// These come from DDP's hooks, or from a node that belongs to no op.
bool blame_without_op(const Process& process, std::string_view error, Finding& finding) {
  if (tells_of(error, TorchError::ReducerNotArmed)) {
    finding.cause = {CauseKind::NoSync,
                     say(process, "{Ddp} was not armed for this backward, and yet tried to finish it"),
                     process.site(process.backwards.back().stack)};
    finding.fixes = {say(process,
                         "under {static_graph}, the first backward must be synchronised: keep it out of "
                         "no_sync(), or drop {static_graph}")};
  } else if (tells_of(error, TorchError::ReducerLacksGradient)) {
    finding.cause.label = say(process,
                              "A parameter that an earlier backward of this step reached has lost its gradient. "
                              "The line that cleared it is not known");
    finding.fixes = {"call zero_grad() only after the synchronised backward and its step"};
  } else if (tells_of(error, TorchError::OnceDifferentiable)) {
    finding.cause.label = "The backward of a Function is marked once_differentiable. Which one is not known";
    finding.fixes = {"write that backward with torch ops, and drop the decorator"};
  }
  return !finding.fixes.empty();
}

}  // namespace

std::optional<Finding> describe(const Process& process, const FailedBackwardFault& fault) {
  const Backward& backward = process.backwards.back();
  Finding finding{.kind = FindingKind::FailedBackward,
                  .message = fmt::format("the backward at {} failed", process.site(backward.stack).brief()),
                  .context = fmt::format("It stopped with \"{}\".", first_sentence(backward.error)),
                  .step = backward.step,
                  .focus = {.backward = process.backwards.size() - 1, .cause = fault.ordinal},
                  .has_no_edit = true};
  if (blame_without_op(process, backward.error, finding)) return finding;
  if (!fault.op) return std::nullopt;
  blame_node(process, fault, backward.error, finding);
  const Site forward = finding.cause.site;
  if (fault.rebound_at != 0) {
    finding.cause = {CauseKind::Data, say(process, "A parameter behind that gradient is given new {data} here"),
                     process.site(fault.rebound_at)};
    finding.story = {{Role::Read, "The gradient that does not fit comes from here", forward}};
    finding.fixes = {
        "if this changes its shape or device, make a new Parameter in its place, and give that to the optimizer"};
  } else if (fault.raised_at != 0 && finding.cause.kind == CauseKind::CustomFunction) {
    finding.story = {{Role::Made, "The Function is applied here", forward}};
    finding.cause = {CauseKind::CustomFunction, "What this returns does not fit the Function's arguments",
                     process.site(fault.raised_at)};
  } else if (fault.raised_at != 0 && finding.cause.kind == CauseKind::Exception) {
    finding.cause = {CauseKind::Exception, "It was raised here", process.site(fault.raised_at)};
    finding.story = {{Role::Made, "Backward came there for what this line computed", forward}};
    finding.fixes = {"mend that error, which the forward did not meet"};
  }
  return finding;
}

}  // namespace gradblame
