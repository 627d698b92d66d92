// Backward was called on a tensor whose graph reaches no parameter.
#include <fmt/core.h>

#include <algorithm>

#include "analyzer/diagnoses/diagnoses.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

bool was_refused(const Backward& backward) {
  return backward.failed() && contains(backward.error, "does not require grad and does not have a grad_fn");
}

// Gradients with respect to an input (saliency, an attack) also reach no parameter, so a backward that goes through
// is suspect only if an optimizer then stepped on parameters that no backward ever reached.
bool went_nowhere(const Process& process, const Backward& backward) {
  if (!backward.completed() || !backward.accumulates() || backward.reached != 0 || backward.undefined != 0 ||
      process.steps.empty())
    return false;
  return std::all_of(process.parameters.begin(), process.parameters.end(),
                     [](const Parameter& each) { return each.gradients == 0; }) &&
         process.steps.back().with_gradient == 0;
}

std::vector<Finding> explain(const Job& job, const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  ParameterList all;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    if (!process.parameters[id].is_buffer && !process.parameters[id].replaced) all.push_back(id);
  }
  std::vector<LostGradient> losses = explain_lost_gradients(job, process, index, all);
  std::erase_if(losses, [](const LostGradient& lost) { return !lost.reaches_loss; });
  // Layers that are frozen beside a real cut are frozen on purpose.
  const auto is_frozen = [](const LostGradient& lost) {
    return lost.cut.cause.kind == "requires-grad-off" || lost.cut.cause.kind == "unknown";
  };
  if (!std::all_of(losses.begin(), losses.end(), is_frozen)) std::erase_if(losses, is_frozen);
  if (losses.empty() && !backward.failed()) return {};
  const Site called = process.site(backward.stack);
  if (losses.empty()) {
    losses.push_back({.cut = {{.label = "No parameter's value was seen to flow into this loss"},
                              "compute the loss from the model's output with torch ops",
                              {{"backward", "Backward is called here", called}}}});
  }
  std::vector<Finding> found;
  for (const LostGradient& lost : losses) {
    Finding& finding = found.emplace_back(finding_from(job, process, index, "loss-without-grad", lost));
    finding.severity = backward.failed() ? Severity::Error : Severity::Warning;
    finding.message =
        fmt::format("the loss of the backward at {} has no gradient path to any parameter", called.brief());
    finding.context = backward.failed()
                          ? "PyTorch stopped there with \"does not require grad and does not have a grad_fn\"."
                          : "Nothing is raised, because the loss itself requires grad, and nothing learns.";
    finding.remarks.emplace_back("Setting requires_grad on the loss only hides this.");
    finding.fixes = {lost.cut.fix};
  }
  return found;
}

}  // namespace

void diagnose_loss_without_grad(const Job& job, Findings& findings) {
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    const auto& backwards = process->backwards;
    auto found = std::find_if(backwards.begin(), backwards.end(), was_refused);
    if (found == backwards.end() && !backwards.empty() && went_nowhere(*process, backwards[0]))
      found = backwards.begin();
    if (found == backwards.end()) continue;
    const auto index = static_cast<size_t>(found - backwards.begin());
    for (Finding& finding :
         explanations.get(likeness_of(*process, *found, {}), [&] { return explain(job, *process, index); })) {
      findings.add(*process, std::move(finding));
    }
  }
}

}  // namespace gradblame
