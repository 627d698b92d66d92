#include "analyzer/advice/faults/marked_ready_twice.h"

#include <fmt/core.h>

#include "analyzer/advice/frameworks.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

Evidence arrival_evidence(const Process& process, std::string_view which, const ReadyTwiceFault::Arrival& arrival) {
  const bool is_nested = arrival.nested_in != 0;
  return {Role::Arrival,
          fmt::format("The {} gradient came from {}", which,
                      is_nested ? "the checkpoint called here" : "a use outside any checkpoint, in this backward"),
          is_nested ? process.site_of(arrival.nested_in) : process.site(arrival.backward)};
}

void describe_reentrant_checkpoint(const Process& process, const ReadyTwiceFault& fault, Finding& finding) {
  finding.cause = {
      CauseKind::ReentrantCheckpoint,
      say(process, "This reentrant checkpoint runs a backward of its own, which reports the parameters in it to {ddp}"),
      process.site_of(fault.blamed_op)};
  if (fault.arrivals.size() == 1) {
    finding.remarks = {
        "find_unused_parameters cannot see into a reentrant checkpoint, so it had already written them off as unused."};
  } else {
    finding.story = {arrival_evidence(process, "first", fault.arrivals.front()),
                     arrival_evidence(process, "second", fault.arrivals.back())};
  }
  // Only torch's own checkpoint has that option.
  if (!has_frame(finding.cause.site, FrameRole::Checkpoint)) {
    finding.cause.label = say(
        process, "This Function's backward runs a backward of its own, which reports the parameters in it to {ddp}");
    if (process.code.native() == nullptr)
      finding.fixes.emplace_back("or use torch.utils.checkpoint.checkpoint with use_reentrant=False in its place");
    return;
  }
  finding.fixes = {non_reentrant_setting(finding.cause.site)};
}

}  // namespace

Finding describe(const Process& process, const ReadyTwiceFault& fault) {
  const Backward& backward = process.backwards[fault.backward];
  const Site failed = process.site(backward.stack), blamed = process.site(fault.blamed_at);
  Finding finding{
      .kind = FindingKind::MarkedReadyTwice,
      .message = say(process, "was reported to {ddp} as ready twice"),
      .context = say(process, "{Ddp} stopped the backward at {0} with \"Expected to mark a variable ready only once\".",
                     {failed.brief()}),
      .parameters = {process.parameters[fault.parameter].name},
      .step = backward.step,
      .fixes = {python_or_cpp(process, "if the graph is the same in every step, give DDP static_graph=True",
                              "if the graph is the same in every step, call set_static_graph() on the reducer")},
      .focus = {.backward = fault.backward, .cause = fault.blamed_op}};
  switch (fault.reason) {
    case ReadyTwiceFault::Reason::ReentrantCheckpoint:
      describe_reentrant_checkpoint(process, fault, finding);
      return finding;
    case ReadyTwiceFault::Reason::EarlierBackward:
      finding.cause = {CauseKind::EarlierBackward, "This earlier backward of the same forward had already reported it",
                       blamed};
      finding.story = {{Role::Arrival, "The second gradient came from this backward", failed}};
      finding.fixes = {"add the losses and call backward once", say(process, "or {arm} for each backward")};
      return finding;
    case ReadyTwiceFault::Reason::UsedOutsideForward:
      finding.cause = {CauseKind::UsedOutsideForward, say(process, "It is used here, outside the {wrapper}'s forward"),
                       blamed};
      finding.fixes = {say(process, "move this into the model's forward, so that it runs through the {wrapper}"),
                       "or turn find_unused_parameters off, if every parameter is used in every step"};
      break;
    case ReadyTwiceFault::Reason::OutputHidden:
      finding.cause = {CauseKind::OutputHidden,
                       say(process, "This tensor leaves the forward in a way that {ddp} cannot see"), blamed};
      finding.fixes = {"return it from forward, by itself or in a tuple, list or dict"};
      break;
    case ReadyTwiceFault::Reason::TakenForUnused:
      finding.cause.label = "Why there were two reports was not seen";
      return finding;
  }
  finding.remarks = {
      "find_unused_parameters looks from the tensors that forward returns. It found no way to this parameter and "
      "marked it ready as unused; then its gradient came."};
  return finding;
}

}  // namespace gradblame
