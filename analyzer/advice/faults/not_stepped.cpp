#include "analyzer/advice/faults/not_stepped.h"

#include <fmt/core.h>

#include "analyzer/advice/faults/unapplied.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

Cause blame_source_line(const Process& process, CauseKind kind, const char* label, const NotStepped::Line& line) {
  return {.kind = kind, .label = label, .site = process.site_at_line(line.frame, line.line), .is_inferred = true};
}

void blame_missing_step(const Process& process, const NotStepped& fault, const Site& backward, Finding& finding) {
  const bool are_cleared = process.parameters[fault.parameters[0]].clearings > 0;
  finding.cause = {CauseKind::StepSkipped, fmt::format("This {} holds them, and never stepped", fault.optimizer->type),
                   process.site(fault.optimizer->built_at)};
  finding.story = {{Role::Backward, "They get their gradients here", backward}};
  finding.fixes = {
      fmt::format("call its step() after the backward at {}{}", backward.brief(),
                  are_cleared ? ", before the gradients are cleared" : ""),
      "or, if that call stands behind a condition such as a count of accumulated batches, make the condition hold"};
}

void blame_ended_steps(const Process& process, const NotStepped& fault, Finding& finding) {
  const Site step = process.site(fault.step->stack);
  finding.fixes = {fmt::format("see what keeps the loop from its step() after step {}", fault.step->step),
                   "or, if training is meant to end there, leave the loop"};
  if (fault.lines.size() == 1) {
    finding.cause = blame_source_line(process, CauseKind::StepSkipped,
                                      "This is the only condition between backward and the step", fault.lines[0]);
    finding.story = {{Role::Optimizer, "and this is not reached again", step}};
    return;
  }
  finding.cause = {CauseKind::StepSkipped, "This step is not reached again", step};
  for (const auto& [frame, line] : fault.lines)
    finding.story.push_back({Role::Guard, "This condition stands before it", process.site_at_line(frame, line)});
}

void blame_early_clearing(const Process& process, const NotStepped& fault, Finding& finding) {
  finding.cause = {CauseKind::GradientCleared, "Their .grad is None again at this step",
                   process.site(fault.step->stack)};
  finding.fixes = {"keep the order zero_grad(), backward(), step(): nothing may clear them between the last two"};
  if (fault.lines.empty()) return;
  finding.story = {{Role::Optimizer, "so this step finds none", finding.cause.site}};
  finding.cause = blame_source_line(process, CauseKind::GradientCleared, "They are cleared here, after the backward",
                                    fault.lines[0]);
}

}  // namespace

Finding describe(const Process& process, const NotStepped& fault) {
  const Parameter& first = process.parameters[fault.parameters[0]];
  const Site backward = process.site(process.backwards[fault.late ? fault.late->first : first.first_gradient].stack);
  Finding finding = unapplied_warning(process, fault.parameters[0], {}, {});
  finding.parameters = process.names(fault.parameters);
  finding.severity = fault.severity;
  finding.step = 0;
  switch (fault.reason) {
    case NotStepped::Reason::NoStep:
      fault.step != nullptr ? blame_ended_steps(process, fault, finding)
                            : blame_missing_step(process, fault, backward, finding);
      break;
    case NotStepped::Reason::SkippedByScaler:
      finding.context = fmt::format("GradScaler skipped all {}.", counted(process.scaler_updates, "step"));
      finding.cause = {CauseKind::StepSkipped, "Every backward here gave gradients that were infinite or NaN",
                       process.site(process.backwards.back().stack)};
      finding.fixes = {"lower GradScaler's init_scale, or run longer while it halves the scale; or use bfloat16"};
      break;
    case NotStepped::Reason::ClearedFirst:
      blame_early_clearing(process, fault, finding);
      break;
    case NotStepped::Reason::NoWrite:
      finding.cause = {CauseKind::StepSkipped, "Nothing writes them after this backward any more", backward};
      finding.fixes = {"see what keeps the loop from its update from then on"};
      break;
  }
  if (!fault.late) return finding;
  finding.step = process.backwards[fault.late->first].step;
  finding.focus.backward = fault.late->first;
  finding.message = fmt::format("got gradients in the last {} that nothing applied",
                                counted(fault.late->observations, "backward pass"));
  finding.context = "Nothing is raised, and they learn nothing more.";
  return finding;
}

Finding describe(const Process& process, const PiledUpGradients& fault) {
  return {.kind = FindingKind::OptimizerMismatch,
          .severity = Severity::Note,
          .message = "got gradients that pile up, and that nothing reads",
          .context = "Other code moves them, as it would a target network, so this only costs time and memory.",
          .parameters = process.names(fault.parameters),
          .cause = {CauseKind::NotInOptimizer, "They are used with grad mode on here", process.site(fault.used_at)},
          .fixes = {say(process, "run this under {no_grad}, or freeze them with {freeze}")}};
}

}  // namespace gradblame
