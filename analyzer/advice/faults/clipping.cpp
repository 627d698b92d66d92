#include "analyzer/advice/faults/clipping.h"

#include <fmt/core.h>

namespace gradblame {
namespace {

const char* fix_for_shards(const Process& process) {
  if (process.units.empty()) return "all_reduce the squares of the shards' norms, and clip by the root of their sum";
  return process.units.begin()->second.kind == kFsdp1
             ? "call the FSDP wrapper's own clip_grad_norm_, which asks the other ranks"
             : "call torch's clip_grad_norm_ on the parameters themselves, whose norm asks the other ranks";
}

}  // namespace

Finding describe(const Process& process, const WrongClip& fault) {
  const auto tell = [&](const char* message, const std::string& context, CauseKind kind, const char* label,
                        const char* fix) {
    return Finding{.kind = FindingKind::GradientHandling,
                   .severity = Severity::Warning,
                   .message = message,
                   .context = context,
                   .step = fault.late_step,
                   .cause = {kind, label, process.site(fault.stack)},
                   .fixes = {fix},
                   .begins_late = fault.late_step != 0,
                   // A clip by hand computes its factor on other lines.
                   .has_no_edit = !process.code.is_inside(fault.stack, FrameRole::Clipping) ||
                                  (fault.reason == WrongClip::Reason::StillScaled && process.scaler_updates == 0)};
  };
  const auto tell_misplaced = [&](CauseKind kind, const char* label) {
    return tell("the gradients that the optimizer applies are not clipped", "Nothing is raised.", kind, label,
                process.code.has_frame(fault.stack, FrameRole::LightningAutomatic)
                    ? "remove this call, and give the Trainer gradient_clip_val"
                    : "move it between backward() and the optimizer's step()");
  };
  switch (fault.reason) {
    case WrongClip::Reason::BeforeBackward:
      return tell_misplaced(CauseKind::ClippedTooEarly,
                            "This runs before backward, when the step's gradients do not exist yet");
    case WrongClip::Reason::AfterStep:
      return tell_misplaced(CauseKind::ClippedTooLate, "This runs after the step has applied them");
    case WrongClip::Reason::AfterStepInVain: {
      Finding finding = tell_misplaced(CauseKind::ClippedTooLate, "This finds only gradients that a step has applied");
      finding.severity = Severity::Note;
      finding.context = "No audited step reached its limit, so it may be there only to measure the norm.";
      return finding;
    }
    case WrongClip::Reason::StillScaled:
      return tell("the gradients are clipped while they still carry the scaler's factor",
                  "The scaler divides them afterwards, so each step is far too short.", CauseKind::ClippedTooEarly,
                  "This runs before they are unscaled",
                  process.scaler_updates > 0 ? "call scaler.unscale_(optimizer) before this line"
                                             : "divide the gradients by the loss's scale before this line");
    case WrongClip::Reason::Lengthens:
      return tell("the gradients are lengthened where they are short, and never shortened",
                  fmt::format("Nothing is raised. In one step they became {:.3g} times as long.", fault.factor),
                  CauseKind::Rescaled, "This multiplies them by a factor that is never below 1",
                  "bound the factor from above: min(1, limit / norm)");
    case WrongClip::Reason::LengthensAlways: {
      Finding finding = tell(
          "the gradients are lengthened in every step, by a factor that varies",
          fmt::format("In one step they became {:.3g} times as long. That is right if they are meant to be normalised.",
                      fault.factor),
          CauseKind::Rescaled, "This multiplies them by more than 1",
          "if it is meant to clip, bound the factor: min(1, limit / norm)");
      finding.severity = Severity::Note;
      return finding;
    }
    case WrongClip::Reason::PerShard:
      return tell("each rank clips by the norm of its own shard of the gradient",
                  fmt::format("In one step the shards were scaled by {:.3g} and by {:.3g}, which turns the whole.",
                              fault.factor, fault.others_factor),
                  CauseKind::ClippedPerShard, "This scales each shard by a factor of its own", fix_for_shards(process));
  }
  return {};
}

}  // namespace gradblame
