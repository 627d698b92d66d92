#include "analyzer/advice/faults/unsynced_gradients.h"

#include <fmt/core.h>

#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

constexpr const char* kLeaveNoSync =
    "leave no_sync() for the last micro-batch of each window, the one just before the step";
constexpr const char* kCallDdpWrapper =
    "call the DDP wrapper for the forward, outside no_sync() for the last micro-batch";

}  // namespace

Finding describe(const Process& process, const UnsyncedGradients& fault) {
  const auto& [reason, stack, flag_line] = fault.blame;
  const bool is_inferred = flag_line != 0;
  const Site site = is_inferred ? process.site_at_line(stack, flag_line) : process.site(stack);
  const auto tell = [&](CauseKind kind, const char* label, std::vector<std::string> fixes) {
    return Finding{.kind = FindingKind::UnsyncedGradients,
                   .message = fmt::format("took the step at {} on gradients that were not averaged over the ranks",
                                          process.site(fault.step->stack).brief()),
                   .context = "Nothing is raised, and from here on each rank trains a model of its own.",
                   .parameters = process.names(fault.parameters),
                   .step = fault.step->step,
                   .cause = {kind, say(process, label), site, {}, is_inferred},
                   .fixes = std::move(fixes),
                   .focus = {.backward = fault.step->unreduced_backward},
                   .only_changes_values = true};
  };
  using enum UnsyncedGradients::Reason;
  switch (reason) {
    case UnfrozenAfterWrap:
      return tell(CauseKind::UnfrozenAfterWrap,
                  "They become trainable here, after {ddp} chose which parameters to average",
                  {"keep them trainable from the start, and hold them still with a learning rate of 0",
                   python_or_cpp(process, "or wrap the model in a new DDP after thawing them",
                                 "or build a new reducer after thawing them")});
    case AddedAfterWrap:
      return tell(CauseKind::ParameterReplaced, "They are put into the model here, after {ddp} took its parameters",
                  {say(process, "do this before {wrapping}")});
    case ReturnedByGrad:
      return tell(CauseKind::WrapperBypassed,
                  "autograd.grad returns the gradients past {ddp}, which sees only those that backward() accumulates",
                  {"call backward(inputs=...) in its place",
                   "or all_reduce the returned gradients, and divide by the world size"});
    case ForwardUnseen:
      return tell(CauseKind::Unknown, "The forward that used them was not seen", {kCallDdpWrapper});
    case WrapperBypassed:
      return tell(CauseKind::WrapperBypassed,
                  "This calls into the model without its DDP wrapper, whose forward is what arms the averaging",
                  {"call the wrapper itself; if this is another method of the model, reach it from forward"});
    case EarlierBackward:
      return tell(CauseKind::EarlierBackward,
                  "{Ddp} averages once for each {forward}, and this earlier backward used that up",
                  {"add the losses and call backward once", say(process, "or {arm} for each backward")});
    case Converted:
      return tell(CauseKind::ParameterReplaced,
                  "They are moved or cast here, which removes the hooks that {ddp} put on them",
                  {say(process, "do this before {wrapping}, or build the {wrapper} anew afterwards")});
    case HooksLost:
      return tell(CauseKind::Unknown, "{Ddp} expected their gradients, but its hooks on them did not run",
                  {say(process, "build the {wrapper} anew after anything that moves, casts or swaps the parameters")});
    case ReducerNotPrepared:
      return tell(CauseKind::NoSync, "The reducer was not told of this backward, the last before the optimizer's step",
                  {"call prepare_for_backward on the reducer before the last backward of each step"});
    case BackwardInsideForward:
      return tell(CauseKind::BackwardInsideForward,
                  "This backward runs inside DDP's forward, which arms the averaging only as it returns",
                  process.code.has_frame(stack, FrameRole::LightningTrainer)
                      ? std::vector<std::string>{"call self.manual_backward(loss) with syncing on, which arms it"}
                      : std::vector<std::string>{
                            "all_reduce their gradients after this backward, and divide by the world size",
                            "or return this loss from forward, and call backward and the step outside it"});
    case Unknown:
      return tell(CauseKind::Unknown, "{Ddp} was armed for this backward. Why it did not average was not seen",
                  {"see that no other backward or forward of the wrapper comes between this forward and its backward"});
    case FlagSetLate:
      return tell(CauseKind::NoSync, "Syncing is set here, after the forward, which is where DDP reads the flag",
                  {"set it before the forward at " + process.site(stack).brief()});
    case FlagSwitchedOff:
      return tell(CauseKind::NoSync, "Syncing is switched off here for the last forward before the optimizer's step",
                  {"make this true for the last micro-batch of each window, the one just before the step"});
    case NoSync:
      return tell(CauseKind::NoSync, "The last forward before the optimizer's step ran here, under no_sync",
                  {kLeaveNoSync});
  }
  return {};
}

Finding describe(const Process& process, const UnreducedShards& fault) {
  return {.kind = FindingKind::UnsyncedGradients,
          .message = fmt::format("took the step at {} before FSDP had reduced their gradients",
                                 process.site(fault.step.stack).brief()),
          .context = fault.step_failed
                         ? "The step failed, because the gradients were whole and the parameters only shards."
                         : "Nothing is raised, but the shards that the optimizer holds lack this backward's gradients.",
          .parameters = process.names(fault.parameters),
          .step = fault.step.step,
          .cause = {CauseKind::NoSync, "The last pass before the optimizer's step ran here, with syncing switched off",
                    process.site(fault.pass)},
          .fixes = {process.parameters[fault.parameters[0]].is_under_fsdp2
                        ? "call set_requires_gradient_sync(True) before the last backward of each window"
                        : kLeaveNoSync},
          .focus = {.backward = fault.backward}};
}

Finding describe(const Job& job, const OutsideWrapper& fault) {
  const Process& process = *job.processes[0];
  const Optimizer& optimizer = process.optimizers.at(fault.step->optimizer);
  const std::string by_hand = "all_reduce their gradients before the step, and divide by the world size";
  Finding finding{.kind = FindingKind::UnsyncedGradients,
                  .message = "took steps on gradients that were not averaged over the ranks",
                  .context = "Nothing is raised, and each rank trains values of its own.",
                  .parameters = {process.parameters[fault.id].name},
                  .step = fault.step->step,
                  .remarks = {"If each rank is meant to have its own, allow this finding in gradblame.toml."},
                  .only_changes_values = true};
  for (const auto& each : job.processes) finding.ranks.push_back(each->rank);
  finding.cause = {CauseKind::OutsideWrapper, {}, process.site(fault.stack), finding.ranks};
  using enum OutsideWrapper::Reason;
  switch (fault.reason) {
    case NeverArmed:
      finding.cause.kind = CauseKind::WrapperBypassed;
      finding.cause.label = "No forward of their DDP wrapper armed the averaging before this step";
      finding.fixes = {kCallDdpWrapper};
      break;
    case GroupOfOne:
    case Fsdp1OfOne:
      finding.cause.label = "This wrapper averages over a group that holds only its own rank";
      finding.fixes = {fault.reason == Fsdp1OfOne
                           ? "with shards of one rank, use NO_SHARD on a mesh or a group of all ranks"
                           : "give it a group of all the ranks that train this model"};
      break;
    case LeftOut:
    case LeftOutOfAccelerate:
      finding.cause.label = "They are created here, and belong to nothing that averages gradients";
      finding.story = {{Role::Optimizer, fmt::format("This {} steps them on each rank", optimizer.type),
                        process.site(optimizer.built_at)}};
      finding.fixes = {
          fault.reason == LeftOutOfAccelerate
              ? "make them part of a module that goes through accelerator.prepare"
              : say(process, "make them part of the model before {wrapping}, or give them a {wrapper} of their own"),
          "or " + by_hand};
      if (process.wraps.empty()) finding.fixes = {by_hand};
      break;
    case NothingAveraged:
      finding.severity = Severity::Warning;
      finding.cause.label = "Nothing averages their gradients before this step, although the ranks share their results";
      finding.fixes = {
          python_or_cpp(process, "wrap the model in DistributedDataParallel", "give the parameters to a c10d::Reducer"),
          "or " + by_hand};
      break;
  }
  return finding;
}

}  // namespace gradblame
