#include "analyzer/advice/faults/loss_without_grad.h"

#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"

namespace gradblame {
namespace {

// One loss is one finding, so the other groups are told beside the one that is blamed.
LostGradient with_other_groups(const LossWithoutGradFault& fault, const char* label) {
  constexpr size_t kMostTold = 4;
  LostGradient whole = fault.blamed;
  for (const LostGradient& other : fault.others) {
    whole.parameters.insert(whole.parameters.end(), other.parameters.begin(), other.parameters.end());
    if (whole.cut.story.size() < kMostTold && other.cut.cause.site.location() != nullptr)
      whole.cut.story.push_back({Role::ParallelCut, label, other.cut.cause.site});
  }
  return whole;
}

LostGradient as_one_group(const Job& job, const Process& process, const LossWithoutGradFault& fault) {
  switch (fault.reason) {
    case LossWithoutGradFault::Reason::CutOff:
      return with_other_groups(fault, "Other parameters are cut off here");
    case LossWithoutGradFault::Reason::ConstantLoss:
      return fault.blamed;
    case LossWithoutGradFault::Reason::LeftOut:
      return with_other_groups(fault, "Other trainable parameters stay out of the loss here");
    case LossWithoutGradFault::Reason::Frozen: {
      LostGradient whole = with_other_groups(fault, "The others were frozen here");
      const ParameterList& last = fault.blamed.parameters;
      whole.cut.cause.label =
          fmt::format("{} {} {} here", subject_of(job, process.names(last)), last.size() == 1 ? "is" : "are",
                      whole.blamed_op != 0 ? "frozen" : "created frozen");
      return whole;
    }
    case LossWithoutGradFault::Reason::NoParameterSeen:
      break;
  }
  return {
      .cut = {{.label = "No parameter's value was seen to flow into this loss"},
              Remedy::ComputeLossFromModel,
              {{Role::Backward, "Backward is called here", process.site(process.backwards[fault.backward].stack)}}}};
}

}  // namespace

Finding describe(const Job& job, const Process& process, const LossWithoutGradFault& fault) {
  const Backward& backward = process.backwards[fault.backward];
  const LostGradient lost = as_one_group(job, process, fault);
  Finding finding = finding_from(job, process, fault.backward, FindingKind::LossWithoutGrad, lost);
  finding.severity = backward.failed() ? Severity::Error : Severity::Warning;
  finding.message = fmt::format("the loss of the backward at {} has no gradient path to any parameter",
                                process.site(backward.stack).brief());
  finding.context = backward.failed()
                        ? "PyTorch stopped there with \"does not require grad and does not have a grad_fn\"."
                        : "Nothing is raised, because the loss itself requires grad, and nothing learns.";
  if (backward.failed()) finding.remarks.emplace_back("Setting requires_grad on the loss would only hide this.");
  finding.fixes = mends(process, lost);
  if (finding.fixes.empty()) finding.fixes = {"compute the loss from a part of the model that is trainable"};
  return finding;
}

}  // namespace gradblame
