#include "analyzer/advice/faults/gradient_handling.h"

#include <fmt/core.h>

namespace gradblame {
namespace {

std::string fix_for(const Process& process, const NeverCleared& fault, HabitOnset onset) {
  if (fault.is_in_own_sum) return "zero the loop's own sums after each step: zero_grad() does not reach them";
  if (fault.defers_updates) return "call the optimizer's zero_grad() after each step() that updates the weights";
  if (onset.is_late)
    return fmt::format("see why, from step {} on, zero_grad() is not reached or misses them", onset.step);
  if (fault.parameters.size() < process.list(fault.step->with_gradient).size())
    return "the loop's zero_grad() misses these: call that of the optimizer which steps them";
  return fmt::format("call the optimizer's zero_grad() after each step, or before the backward at {}",
                     process.site(process.backwards[fault.backward].stack).brief());
}

}  // namespace

Finding describe(const Process& process, const NeverCleared& fault, HabitOnset onset) {
  Finding finding{
      .kind = FindingKind::GradientHandling,
      .severity = Severity::Warning,
      .message = "kept the gradients of earlier steps, which were then applied again",
      .context = "Nothing is raised, but each step applies the sum of all gradients since they were last cleared.",
      .parameters = process.names(fault.parameters),
      .step = onset.step,
      .cause = {CauseKind::NeverCleared,
                onset.is_late ? "Nothing clears them after this step any more" : "Nothing clears them after this step",
                process.site(fault.previous->stack)},
      .story = {{Role::Backward, "so this adds to them", process.site(process.backwards[fault.backward].stack)}},
      .fixes = {fix_for(process, fault, onset)},
      .focus = {.backward = process.with_ops_like(fault.backward)},
      .begins_late = onset.is_late,
      .has_no_edit = fault.is_in_own_sum || fault.defers_updates};
  if (!fault.is_in_own_sum) return finding;
  finding.story.clear();
  finding.cause.label = fault.own_sum != 0 ? "This adds to a sum that still holds the earlier steps' gradients"
                                           : "This applies a sum of the loop's own, which nothing empties";
  if (fault.own_sum != 0) finding.cause.site = process.site(fault.own_sum);
  return finding;
}

Finding describe(const Process& process, const DroppedBackwards& fault, HabitOnset onset) {
  const Site backward = process.site(process.backwards[fault.backward].stack);
  Finding finding{
      .kind = FindingKind::GradientHandling,
      .severity = Severity::Warning,
      .message = fmt::format("lost {} of the {} backward passes of a step", fault.dropped, fault.dropped + fault.kept),
      .context = "Nothing is raised, but their gradients are computed and never applied.",
      .parameters = process.names(fault.parameters),
      .step = onset.late_step(),
      .cause = {CauseKind::GradientCleared, "This backward's gradients are gone before the step", backward},
      .fixes = {"clear the gradients once in each step, before its first backward"},
      .focus = {.backward = fault.backward},
      .begins_late = onset.is_late,
      .has_no_edit = true};
  if (fault.stack == 0) return finding;
  finding.cause.site = process.site(fault.stack);
  finding.cause.label = fault.is_overwritten ? "This puts a later gradient in their place"
                                             : "This clears them before a step has applied them";
  finding.story = {{Role::Backward, "They come from this backward", backward}};
  if (fault.is_overwritten) finding.fixes = {"add each gradient to the sum here, and empty the sum after the step"};
  return finding;
}

Finding describe_occasional(const Process& process, const DroppedBackwards& fault) {
  Finding finding = describe(process, fault, {});
  finding.severity = Severity::Note;
  finding.step = fault.step->step;
  finding.context = "That happens in some steps only, as at the end of an epoch, and may be meant.";
  finding.fixes = {"if it is not, clear the gradients only after a step has applied them"};
  return finding;
}

Finding describe(const Process& process, const LeakedGradient& fault) {
  const bool is_unmeant = fault.is_spent || fault.is_opposed;
  return {.kind = FindingKind::GradientHandling,
          .severity = is_unmeant ? Severity::Warning : Severity::Note,
          .message = is_unmeant ? "also learned from a loss that is meant for another optimizer"
                                : "also learned from a loss that another optimizer applies",
          .context = is_unmeant ? "Nothing is raised." : "That is right if both are meant to lower it.",
          .parameters = process.names(fault.parameters),
          .cause = {CauseKind::LeakedGradient, "This backward passes through them, and leaves gradients behind",
                    process.site(fault.foreign->stack)},
          .story = {{Role::Optimizer, "Nothing clears those before this step", process.site(fault.step->stack)}},
          .fixes = {fault.own > fault.foreign
                        ? fmt::format("call their optimizer's zero_grad() just before their own backward, at {}",
                                      process.site(fault.own->stack).brief())
                        : "give this backward the other network's parameters as its `inputs`",
                    process.code.has_frame(fault.foreign->stack, FrameRole::Lightning)
                        ? "or put toggle_optimizer and untoggle_optimizer around the other network's turn"
                        : "or freeze them during the other network's turn"},
          .focus = {.backward = fault.foreign->index},
          .has_no_edit = !fault.is_spent};
}

}  // namespace gradblame
