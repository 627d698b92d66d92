// A parameter gets gradients, but no optimizer holds that object and nothing else updates it.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/diagnoses/diagnoses.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr uint64_t kUsualSkippedSteps = 2;

Finding warning(const Process& process, ParameterId id, Cause cause, std::vector<std::string> fixes) {
  return {.kind = "optimizer-mismatch",
          .severity = Severity::Warning,
          .message = fmt::format("got gradients in {} that nothing applied",
                                 counted(process.parameters[id].gradients, "backward")),
          .context = "Nothing is raised; they keep their first values.",
          .parameters = {process.parameters[id].name},
          .cause = std::move(cause),
          .fixes = std::move(fixes),
          .focus = {.backward = process.parameters[id].first_gradient}};
}

bool has(const ParameterList& list, ParameterId id) { return std::find(list.begin(), list.end(), id) != list.end(); }

// The optimizer that trains the parameter's nearest relatives is the one that should have had it.
const Optimizer* nearest_optimizer(const Process& process, ParameterId id) {
  for (ModuleId module = process.parameters[id].module; module != 0; module = process.module(module).parent) {
    for (const auto& [number, optimizer] : process.optimizers) {
      const ParameterList& held = process.list(optimizer.held);
      if (optimizer.steps > 0 &&
          std::any_of(held.begin(), held.end(), [&](ParameterId other) { return process.owns(module, other); }))
        return &optimizer;
    }
  }
  return &process.optimizers.at(process.steps.front().optimizer);
}

Finding explain(const Process& process, ParameterId id) {
  const Parameter& parameter = process.parameters[id];
  for (const auto& [number, optimizer] : process.optimizers) {
    const Site built = process.site(optimizer.built_at);
    if (has(process.list(optimizer.stand_ins), id)) {
      return warning(
          process, id,
          {"parameter-replaced", "This optimizer is given tensors that are not the shards which FSDP trains", built},
          {"build the optimizer right after the model is sharded, before any forward; after a forward, call reshard() "
           "first"});
    }
    for (const ParameterId old : process.list(optimizer.held)) {
      if (!process.parameters[old].replaced || process.parameters[old].name != parameter.name) continue;
      const StackId swapped = process.parameters[old].replaced_at;
      Finding finding =
          warning(process, id, {"parameter-replaced", "The model gets a new Parameter here", process.site(swapped)},
                  {"build the optimizer after this line",
                   "or keep the old Parameter and copy into it: with torch.no_grad(): old.copy_(new)"});
      finding.story = {{"optimizer", "but the optimizer was built before, and holds the old one", built}};
      if (swapped == 0)
        finding.cause = {"parameter-replaced",
                         "This optimizer holds a Parameter that the model has since swapped for another", built};
      if (swapped == 0) finding.story.clear();
      if (swapped == 0) finding.fixes = {"build the optimizer after the model has been moved or converted"};
      return finding;
    }
  }
  const Optimizer& nearest = *nearest_optimizer(process, id);
  return warning(process, id,
                 {"not-in-optimizer", fmt::format("This {} is not given them, nor is any other", nearest.type),
                  process.site(nearest.built_at)},
                 {"add them to the optimizer's parameters",
                  "if they are not meant to learn, freeze them with requires_grad_(False), which also saves their "
                  "gradients' time and memory"});
}

// GradScaler skips a step whose gradients are not finite. A few such steps are normal.
void check_all_skipped(const Process& process, Findings& findings) {
  if (!process.steps.empty() || process.scaler_updates <= kUsualSkippedSteps) return;
  for (const auto& [number, optimizer] : process.optimizers) {
    ParameterList fed = process.list(optimizer.held);
    std::erase_if(
        fed, [&](ParameterId id) { return process.parameters[id].gradients == 0 || process.parameters[id].updated; });
    if (fed.empty()) continue;
    Finding finding = warning(process, fed[0],
                              {"step-skipped", "Every backward here gave gradients that were infinite or NaN",
                               process.site(process.backwards.back().stack)},
                              {"find the overflow with torch.autograd.detect_anomaly(), or use bfloat16; if the run "
                               "was short, lower GradScaler's init_scale"});
    finding.parameters = process.names(fed);
    finding.context = fmt::format("GradScaler skipped all {}.", counted(process.scaler_updates, "step"));
    findings.add_about_parameters(process, std::move(finding));
  }
}

std::vector<bool> held_parameters(const Process& process) {
  std::set<ListId> lists;
  for (const auto& [number, optimizer] : process.optimizers) lists.insert(optimizer.held);
  for (const Step& step : process.steps) lists.insert(step.trainable);
  std::vector<bool> held(process.parameters.size());
  for (const ListId list : lists) {
    for (const ParameterId id : process.list(list)) held[id] = true;
  }
  return held;
}

}  // namespace

void diagnose_optimizer_mismatch(const Job& job, Findings& findings) {
  std::map<std::string, Finding> explained;
  for (const auto& process : job.processes) {
    check_all_skipped(*process, findings);
    if (process->steps.empty()) continue;
    const std::vector<bool> held = held_parameters(*process);
    for (ParameterId id = 0; id < held.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (held[id] || parameter.gradients == 0 || parameter.is_buffer || parameter.replaced ||
          (parameter.updated && !parameter.is_sharded))
        continue;
      if (process->backwards[parameter.first_gradient].begin > process->steps.back().ordinal) continue;
      if (!explained.contains(parameter.name) && findings.blames_parameter(parameter.name)) continue;
      if (!explained.contains(parameter.name)) explained.emplace(parameter.name, explain(*process, id));
      findings.add_about_parameters(*process, explained.at(parameter.name));
    }
  }
}

}  // namespace gradblame
