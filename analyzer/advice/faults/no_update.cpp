#include "analyzer/advice/faults/no_update.h"

#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

constexpr const char* kKeepFloat32 = "keep the trained weights in float32, and run the forward under autocast";

Cause blame_type(const Process& process, ParameterId id, const Optimizer& optimizer, StackId cast) {
  const char* type = (process.parameters[id].values.first_classes & Operand::kHalf) != 0 ? "float16" : "bfloat16";
  if (cast != 0) return {CauseKind::RoundedAway, fmt::format("They are cast to {} here", type), process.site(cast)};
  return {CauseKind::RoundedAway, fmt::format("This {} is given them in {}", optimizer.type, type),
          process.site(optimizer.built_at)};
}

void blame_lost_update(const NoUpdate& fault, Finding& finding) {
  const Process& process = *fault.parameter->process;
  const Optimizer& optimizer = process.optimizers.at(fault.parameter->history().optimizer);
  const Site built = process.site(optimizer.built_at);
  const char* when = fault.from_step == 0 ? "in every step" : "from that step on";
  switch (fault.reason) {
    case NoUpdate::Reason::ZeroSchedule:
      finding.cause = {CauseKind::ZeroLearningRate, fmt::format("Under this schedule their rate is zero {}", when),
                       process.site(optimizer.scheduled_at)};
      finding.story = {{Role::Optimizer, "It multiplies the rate that is set here", built}};
      finding.fixes = {
          fault.from_step == 0
              ? "check the number of steps that it is given, which must be above zero, and that its step() "
                "is called after each of the optimizer's; a warm-up that is stepped once an epoch spends "
                "the first at zero"
              : fmt::format("give it the run's whole number of steps, here {}, and call its step() once for "
                            "each of the optimizer's",
                            optimizer.steps)};
      return;
    case NoUpdate::Reason::ZeroRate:
      finding.cause = {CauseKind::ZeroLearningRate,
                       fmt::format("Their rate in this {} is zero {}", optimizer.type, when), built};
      finding.fixes = {
          fault.from_step == 0
              ? "check the rate that it is given, and any code that sets it later, for a whole-number division"
              : "check the code that sets the rate of its parameter groups during the run",
          say(process, "or, if they are meant to stay as they are, freeze them with {freeze}")};
      return;
    case NoUpdate::Reason::NarrowType:
      finding.cause = blame_type(process, fault.parameter->id, optimizer, fault.stack);
      finding.cause.label += ", where each update is too small for their size, and is rounded away";
      finding.fixes = {kKeepFloat32, "or use an optimizer with Kahan summation or stochastic rounding"};
      return;
    case NoUpdate::Reason::TooSmall:
      finding.cause = {CauseKind::RoundedAway, fmt::format("The steps of this {} change nothing", optimizer.type),
                       built};
      finding.fixes = {"check that its rate, and any limit for clipping, are not so small that the update is lost"};
      if (fault.from_step != 0 && optimizer.scheduled_at != 0)
        finding.story = {
            {Role::Optimizer, "This schedule has brought its rate down", process.site(optimizer.scheduled_at)}};
      return;
    case NoUpdate::Reason::ZeroedGradient:
      finding.cause = fault.stack != 0
                          ? Cause{CauseKind::GradientCleared, "This makes their gradients zero before the step",
                                  process.site(fault.stack)}
                          : Cause{CauseKind::GradientCleared, "Their .grad is zero when this optimizer steps", built};
      finding.fixes = {"let nothing clear them, or scale them by zero, between backward() and step()"};
      return;
  }
}

}  // namespace

Finding describe(const NoUpdate& fault) {
  const TrainedParameter& trained = *fault.parameter;
  // Momentum is scaled by the rate too, so the first step at zero is exact. Weights are read only now and then.
  const bool is_exact = fault.reason == NoUpdate::Reason::ZeroRate || fault.reason == NoUpdate::Reason::ZeroSchedule;
  Finding finding{.kind = FindingKind::NoUpdate,
                  .severity = fault.severity,
                  .message = fault.from_step == 0 ? fmt::format("stayed the same through all {}",
                                                                counted(trained.history().steps(), "step"))
                                                  : fmt::format("stayed the same from step {} on{}", fault.from_step,
                                                                is_exact ? "" : ", if not earlier"),
                  .context = "The gradients are not zero, and nothing is raised.",
                  .ranks = trained.ranks,
                  .parameters = {trained.parameter().name},
                  .step = fault.from_step,
                  .focus = {.backward = trained.history().first_step()},
                  .only_changes_values = true};
  blame_lost_update(fault, finding);
  finding.cause.ranks = trained.ranks;
  return finding;
}

Finding describe(const Process& process, const RefusedUnscaling& fault) {
  return {.kind = FindingKind::NoUpdate,
          .message = "cannot be stepped through GradScaler",
          .context = "It refuses to unscale gradients in float16.",
          .parameters = {process.parameters[fault.parameter].name},
          .step = process.step_count + 1,
          .cause = blame_type(process, fault.parameter, *fault.optimizer, fault.cast_at),
          .story = {{Role::Failed, "It fails here", process.site(fault.failed_at)}},
          .fixes = {std::string(kKeepFloat32) + "; frozen ones may stay in float16"}};
}

NotJudged too_early_for_moves(const Job& job, const std::vector<std::string>& parameters, uint64_t steps_needed) {
  return {GapKind::Undecided,
          fmt::format("whether {} can learn: no update showed in {}", subject_of(job, parameters),
                      counted(job.processes[0]->step_count, "step")),
          fmt::format("record at least {} steps after any warm-up", steps_needed)};
}

}  // namespace gradblame
