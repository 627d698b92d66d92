#include "analyzer/advice/faults/fsdp_state.h"

#include <fmt/core.h>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

Finding about_unit(const Process& process, uint32_t unit, std::string_view predicate, Cause cause,
                   std::vector<std::string> fixes) {
  return {
      .kind = FindingKind::FsdpState,
      .message = fmt::format("the FSDP unit `{}` {}", process.module_label(process.units.at(unit).module), predicate),
      .parameters = process.names(process.units.at(unit).parameters),
      .cause = std::move(cause),
      .fixes = std::move(fixes)};
}

bool is_fsdp2_unit(const Process& process, uint32_t unit) { return process.units.at(unit).kind == kFsdp2; }

Finding about_unit_in_backward(const Process& process, const UnitBackwardFault& fault) {
  using enum UnitBackwardFault::Reason;
  const Site site = process.site(fault.blamed.stack);
  const bool in_lightning = process.code.has_frame(fault.blamed.stack, FrameRole::LightningTrainer);
  switch (fault.reason) {
    case InsideForward:
      return about_unit(
          process, fault.unit, "was still in its forward when backward started",
          {CauseKind::BackwardInsideForward, "This backward runs inside the forward", site},
          {in_lightning ? "return the loss from training_step, which Lightning runs as FSDP's forward: use "
                          "automatic optimization, or call manual_backward in on_train_batch_end"
                        : "return the loss from forward, and call backward outside it"});
    case FrozenLate:
    case UnfrozenLate:
      return about_unit(
          process, fault.unit,
          fmt::format("was {} between its forward and its backward", fault.reason == FrozenLate ? "frozen" : "thawed"),
          {CauseKind::RequiresGradOff, "This changes requires_grad after the forward chose FSDP's hooks", site},
          {"change requires_grad (or toggle the optimizer) before the forward, and leave it until backward has ended"});
    case OutputOverwritten:
      return about_unit(
          process, fault.unit, "was not gathered for backward, because the hook on its output was lost",
          {CauseKind::InplaceOp,
           fmt::format("`{}` writes to the unit's output, which is a view, and autograd drops its hooks",
                       fault.blamed.name),
           site},
          {"use the out-of-place form, as in `x = x + y`", "or return a .clone() from the unit's forward"});
    case OutputHidden:
      return about_unit(process, fault.unit,
                        "was not ready for backward, which came in through a tensor that its forward did not return",
                        {CauseKind::OutputHidden,
                         "This tensor is kept and not returned, and FSDP arms backward only on returned tensors", site},
                        {fmt::format("also return this very tensor from {}; keeping it as well is fine",
                                     in_lightning ? "training_step" : "forward")});
    case SecondBackward:
      break;
  }
  return about_unit(
      process, fault.unit, "had already finished a backward since its last forward",
      {CauseKind::EarlierBackward,
       "This backward made FSDP free the gathered weights, and forget that another forward still needs them", site},
      {"add the losses and call backward once", "or follow each forward with its own backward"});
}

}  // namespace

Finding describe(const Process& process, const MixedUnitFault& fault) {
  const Wrap& wrap = fault.wrap;
  const std::string frozen = listed(fold_names(process.names(wrap.frozen), process.names(wrap.parameters)));
  return {.kind = FindingKind::FsdpState,
          .message = fmt::format("the FSDP unit `{}` would hold frozen and trainable parameters in one flat parameter",
                                 process.module_label(wrap.module)),
          .context = "A flat parameter has one requires_grad, so FSDP refused to build it.",
          .parameters = process.names(wrap.parameters),
          .cause = {CauseKind::RequiresGradOff, "This freezes " + frozen, process.site(fault.frozen_at)},
          .story = {{Role::Failed, "and the unit is built here", process.site(wrap.stack)}},
          .fixes = {"give FSDP use_orig_params=True", "or wrap the frozen modules as units of their own"}};
}

Finding describe(const Process& process, const ReboundFault& fault) {
  const Site site = process.site(fault.rebinding.stack);
  Finding finding{.kind = FindingKind::FsdpState,
                  .message = fault.is_cast ? "an FSDP unit would hold parameters of different types"
                                           : "a parameter of an FSDP unit has changed its shape",
                  .context = fmt::format("FSDP stopped with \"{}\".", first_sentence(fault.failure.message)),
                  .parameters = process.names(fault.rebinding.parameters),
                  .cause = {CauseKind::Data, "It is given new .data here", site},
                  .story = {{Role::Failed, "FSDP meets that here", process.site(fault.failure.stack)}},
                  .fixes = {"change the shape before the model is sharded"},
                  .has_no_edit = true};
  if (!fault.is_cast) return finding;
  finding.cause = {CauseKind::ParameterReplaced, "This is the last cast, and it leaves some of them out", site};
  finding.fixes = {
      "keep the parameters of a unit in one type, and choose the type to compute in with FSDP's mixed precision",
      "or make the modules of the other type units of their own"};
  return finding;
}

Finding describe(const Process& process, const ShardReadFault& fault) {
  const std::string& name = process.parameters[fault.parameter].name;
  Finding finding =
      fault.bypass != 0
          ? about_unit(process, fault.unit, "was run without FSDP's forward, so its weights were still sharded",
                       {CauseKind::WrapperBypassed, "This calls into the module past FSDP", process.site(fault.bypass)},
                       {is_fsdp2_unit(process, fault.unit)
                            ? "call the module itself, or register this method with register_fsdp_forward_method"
                            : "call the FSDP wrapper itself; for inference, wrap the call in "
                              "FSDP.summon_full_params(model, writeback=False)"})
          : about_unit(process, fault.unit,
                       fmt::format("had `{}` read outside its forward, where it is only a shard", name),
                       {CauseKind::UsedOutsideForward, "It is read here", process.site(fault.op.stack)},
                       {"call the module that owns it, or move this computation into that module's forward",
                        "or do not shard that module as a unit of its own"});
  if (fault.bypass == 0) finding.parameters = {name};
  finding.step = process.step_count + 1;
  finding.context = fmt::format("`{}` failed with \"{}\".", fault.op.name, first_sentence(fault.failure.message));
  finding.trails = {{"should be", {"SHARDED", "FORWARD", "UNSHARDED", "read"}}, {"was", {"SHARDED", "read"}, 0}};
  return finding;
}

Finding describe(const Process& process, const SecondRootFault& fault) {
  Finding finding =
      about_unit(process, fault.unit, "ran before the root unit ever had, and so took itself for the root",
                 {CauseKind::WrapperBypassed, "This reaches the inner unit past the root", process.site(fault.bypass)},
                 {is_fsdp2_unit(process, fault.unit)
                      ? "do this inside the root's forward, or in a method registered with register_fsdp_forward_method"
                      : "do this inside the root's forward",
                  "or call the root once before this line"});
  finding.context = fmt::format("The root then failed with \"{}\".", first_sentence(fault.failure.message));
  finding.story = {{Role::Failed, "The root is called here", process.site(fault.failure.stack)}};
  finding.trails = {{"should be", {"root: FORWARD", "unit: FORWARD"}}, {"was", {"unit: FORWARD", "root: error"}, 0}};
  return finding;
}

Finding describe(const Process& process, const UnitBackwardFault& fault) {
  const Backward& backward = process.backwards[fault.backward];
  Finding finding = about_unit_in_backward(process, fault);
  finding.step = backward.step;
  finding.focus = {.backward = fault.backward, .cause = fault.blamed.ordinal};
  finding.context = backward.failed()
                        ? fmt::format("The backward at {} failed with \"{}\".", process.site(backward.stack).brief(),
                                      first_sentence(backward.error))
                        : "Nothing is raised, but FSDP never finishes the backward, so gradients pile up from step "
                          "to step in spite of zero_grad.";
  finding.trails = {expected_states(process.units.at(fault.unit)), actual_states(fault.history, backward.failed())};
  if (fault.reason == UnitBackwardFault::Reason::OutputHidden && process.optimizers.size() > 1)
    finding.remarks = {"Unused parameters and switching between the optimizers play no part in this."};
  return finding;
}

}  // namespace gradblame
