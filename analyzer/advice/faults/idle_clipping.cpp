#include "analyzer/advice/faults/idle_clipping.h"

namespace gradblame {

Finding describe(const Process& process, const IdleClipping& fault) {
  const auto tell = [&](const char* message, const char* context, CauseKind kind, const char* label, const char* fix) {
    return Finding{.kind = FindingKind::GradientHandling,
                   .severity = Severity::Warning,
                   .message = message,
                   .context = context,
                   .cause = {kind, label, process.site(fault.stack)},
                   .fixes = {fix}};
  };
  const auto tell_misplaced = [&](CauseKind kind, const char* label) {
    return tell("the gradients that the optimizer applies are not clipped", "Nothing is raised.", kind, label,
                process.code.has_file(fault.stack, FrameRole::LightningAutomatic)
                    ? "remove this call, and give the Trainer gradient_clip_val"
                    : "move it between backward() and the optimizer's step()");
  };
  switch (fault.reason) {
    case IdleClipping::Reason::BeforeBackward:
      return tell_misplaced(CauseKind::ClippedTooEarly,
                            "This runs before backward, when the step's gradients do not exist yet");
    case IdleClipping::Reason::AfterStep:
      return tell_misplaced(CauseKind::ClippedTooLate, "This runs after the step has applied them");
    case IdleClipping::Reason::StillScaled:
      return tell("the gradients are clipped while they still carry the scaler's factor",
                  "The scaler divides them afterwards, so each step is far too short.", CauseKind::ClippedTooEarly,
                  "This runs before they are unscaled", "call scaler.unscale_(optimizer) before this line");
    case IdleClipping::Reason::PerShard:
      return tell("each rank clips by the norm of its own shard of the gradient",
                  "The shards are scaled by different factors, and the whole is longer than the limit.",
                  CauseKind::ClippedPerShard, "This sees only the local shard",
                  "call the FSDP wrapper's own clip_grad_norm_, which asks the other ranks");
  }
  return {};
}

}  // namespace gradblame
