#include "analyzer/advice/faults/graph_freed.h"

#include <fmt/core.h>

#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

void blame_carrier(const Process& process, const GraphFreedFault& fault, const char* label, Finding& finding) {
  finding.cause = {CauseKind::EarlierBackward, label, process.site(fault.carrier.stack)};
  finding.focus.cause = fault.carrier.ordinal;
}

void describe_earlier_step(const Process& process, const GraphFreedFault& fault, std::vector<std::string> fixes,
                           Finding& finding) {
  // An op that ran before the earlier backward only keeps the tensor; which op brings it back cannot be singled out.
  if (fault.carrier.ordinal < fault.earlier->begin) {
    finding.cause.label = "This backward freed it, in an earlier step";
    finding.story = {{Role::Carried, "This result of that step is kept with its graph, and used again",
                      process.site(fault.carrier.stack)}};
  } else {
    blame_carrier(process, fault, "This takes in a tensor from an earlier step, with that step's graph", finding);
    finding.story = {{Role::Made, "The tensor was made here", process.site(fault.shared.stack)},
                     {Role::Freed, "and its graph was freed when this ran before", process.site(fault.earlier->stack)}};
  }
  finding.remarks = {
      say(process,
          "retain_graph{on} is no fix: the graph would grow with every step, and meet weights that have changed.")};
  finding.fixes = std::move(fixes);
}

void describe_computed_once(const Process& process, const GraphFreedFault& fault, Finding& finding) {
  finding.cause = {CauseKind::EarlierBackward, "This tensor is computed once, with a graph, and used in every step",
                   process.site(fault.shared.stack)};
  finding.focus.cause = fault.shared.ordinal;
  finding.story = {{Role::Carried, "It is taken in here", process.site(fault.carrier.stack)},
                   {Role::Freed, "and its graph was freed when this ran before", process.site(fault.earlier->stack)}};
  finding.fixes = {"if what it is computed from must learn, compute it anew in each step",
                   say(process, "if not, compute it under {no_grad}, or .detach() it")};
  finding.has_no_edit = true;
}

void describe_shared_tensor(const Process& process, const GraphFreedFault& fault, Finding& finding) {
  finding.story = {
      {Role::Made, "Both losses depend on the tensor that is made here", process.site(fault.shared.stack)}};
  if (fault.first_use) {
    const Site taken = process.site(fault.first_use->stack);
    finding.story.push_back({Role::Carried, "The first loss takes it in here", taken});
    finding.fixes = {fmt::format(
        "if the first loss is not meant to train what made it (a critic's loss, say), pass it as .detach() at {}",
        taken.brief())};
  }
  finding.fixes.push_back(
      say(process,
          "if both losses are meant to train it, add them and call backward once, or give the first "
          "backward retain_graph{on}"));
}

void describe_sharing(const Process& process, const GraphFreedFault& fault, Finding& finding) {
  using enum GraphFreedFault::Reason;
  const StackId failed = process.backwards[fault.backward].stack;
  const Site made = process.site(fault.shared.stack);
  switch (fault.reason) {
    case Unknown:
      finding.fixes = {"compute the shared part anew for each backward, or detach it"};
      return;
    case AutogradGrad:
      finding.cause.label = "This call of autograd.grad freed it";
      finding.fixes = {
          say(process, "if the loss depends on these gradients, as a penalty does, give this call create_graph{on}"),
          say(process, "if not, give it retain_graph{on}")};
      return;
    case StateCarried:
      return describe_earlier_step(
          process, fault,
          {"detach the tensor before it is carried over, as in `state = state.detach()`",
           "if it is computed from parameters that must learn through it, compute it anew in each step"},
          finding);
    case StateRefilled:
      return describe_earlier_step(
          process, fault,
          {fmt::format("`{}` resets the values and keeps the history: detach the tensor too, or make a new one",
                       fault.carrier.name)},
          finding);
    case LossAccumulated:
      return describe_earlier_step(
          process, fault, {"call backward on this step's loss alone, and keep a running total with loss.item()"},
          finding);
    case ComputedOnce:
      return describe_computed_once(process, fault, finding);
    case FrameworkRepeats:
      finding.story = {{Role::Backward, "The framework then calls backward on the same loss", process.site(failed)}};
      finding.fixes = {"remove this call, and leave backward to the framework"};
      if (process.code.has_frame(failed, FrameRole::LightningTrainer))
        finding.fixes.emplace_back(
            "or set self.automatic_optimization = False, and call self.manual_backward and the optimizer yourself");
      return;
    case SameLoss:
      finding.story = {{Role::Made, "Both are called on the loss that is made here", made}};
      finding.fixes = {
          "call backward once for each loss, and compute the loss anew before the next",
          say(process, "if the second is meant to add the same gradients again, give the first retain_graph{on}")};
      return;
    case AddedToLoss:
      blame_carrier(process, fault, "This adds to a loss that has had its backward already", finding);
      finding.story = {{Role::Freed, "That backward was this one", process.site(fault.earlier->stack)}};
      finding.fixes = {"start the sum anew for the second backward",
                       "or, if one total is meant, drop the first backward"};
      return;
    case SharedTensor:
      return describe_shared_tensor(process, fault, finding);
  }
}

}  // namespace

Finding describe(const Process& process, const GraphFreedFault& fault) {
  const Backward& failed = process.backwards[fault.backward];
  const Site saved = process.site_of(failed.failed_op);
  Finding finding{.kind = FindingKind::GraphFreed,
                  .message = fmt::format("the backward at {} went into a graph that an earlier backward had freed",
                                         process.site(failed.stack).brief()),
                  .context = "PyTorch stopped with \"Trying to backward through the graph a second time\".",
                  .parameters = process.names(process.list(failed.behind_failure)),
                  .step = failed.step,
                  .cause = {.label = "The earlier backward lies outside what was recorded"},
                  .victim = saved,
                  .story = {{Role::Saved, "What is missing was saved here", saved}},
                  .focus = {.backward = fault.backward, .victim = failed.failed_op}};
  if (fault.earlier != nullptr) {
    finding.cause = {CauseKind::EarlierBackward, "This backward freed it", process.site(fault.earlier->stack)};
    finding.focus.cause = fault.earlier->begin;
  }
  describe_sharing(process, fault, finding);
  return finding;
}

}  // namespace gradblame
