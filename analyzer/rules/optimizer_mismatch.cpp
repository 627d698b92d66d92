// A parameter gets gradients, and nothing applies them. Here, because no optimizer holds that object.
#include <algorithm>
#include <set>

#include "analyzer/advice/faults/not_stepped.h"
#include "analyzer/causes/lost_gradients.h"
#include "analyzer/ledger/ledger.h"
#include "analyzer/rules/optimizers/parts.h"
#include "analyzer/rules/optimizers/unapplied.h"

namespace gradblame {
namespace {

std::vector<bool> held_parameters(const Process& process) {
  std::set<ListId> lists;
  for (const auto& [number, optimizer] : process.optimizers) lists.insert(optimizer.held);
  for (const Step& step : process.steps.representatives()) lists.insert(step.trainable);
  std::vector<bool> held(process.parameters.size());
  for (const ListId list : lists) {
    for (const ParameterId id : process.list(list)) held[id] = true;
  }
  return held;
}

// Reached by a backward that is part of training: a step follows it, or it also reaches what an optimizer holds.
// A saliency map of some other network is neither.
std::vector<bool> reached_in_training(const Process& process, const std::vector<bool>& held) {
  std::map<ListId, bool> is_stepped;
  auto step = process.steps.begin();
  for (size_t index = 0; index < process.backwards.size(); ++index) {
    while (step != process.steps.end() && step->ordinal < process.backwards[index].begin) ++step;
    if (step == process.steps.end()) break;
    is_stepped[process.backwards[index].reached] |=
        index + 1 == process.backwards.size() || step->ordinal < process.backwards[index + 1].begin;
  }
  std::vector<bool> reached(held.size());
  for (const auto& [list, stepped] : is_stepped) {
    const ParameterList& parameters = process.list(list);
    if (!stepped && std::none_of(parameters.begin(), parameters.end(), [&](ParameterId id) { return held[id]; }))
      continue;
    for (const ParameterId id : parameters) reached[id] = true;
  }
  return reached;
}

// Those that one line created share their story.
std::map<std::string, ParameterList> unapplied_by_origin(const Process& process) {
  const std::vector<bool> held = held_parameters(process), reached = reached_in_training(process, held);
  std::map<std::string, ParameterList> groups;
  for (ParameterId id = 0; id < held.size(); ++id) {
    const Parameter& parameter = process.parameters[id];
    if (held[id] || !reached[id] || parameter.gradients == 0 || parameter.is_buffer || parameter.replaced ||
        (parameter.updated && !parameter.is_sharded))
      continue;
    const std::string origin = process.code.line_key(parameter.declared_at);
    groups[origin.empty() ? parameter.name : origin].push_back(id);
  }
  return groups;
}

// If the blamed optimizer was given the wrong model, that is also why what it holds gets no gradient.
void account_for_wrong_model(const Process& process, Finding& finding) {
  const auto has_gradients = [&](ParameterId id) {
    const Parameter& parameter = process.parameters[id];
    return parameter.gradients > 0 && parameter.last_gradient >= finding.focus.backward;
  };
  for (const auto& [number, optimizer] : process.optimizers) {
    const ParameterList& held = process.list(optimizer.held);
    if (std::ranges::none_of(held, has_gradients) && process.site(optimizer.built_at).is_on_line_of(finding.cause.site))
      std::ranges::move(process.names(held), std::back_inserter(finding.accounts_for));
  }
}

void note_piled_up(const Job& job, RuleResult& result) {
  const Process& process = *job.processes[0];
  constexpr uint64_t kFewestPiledUp = 3;
  const std::vector<bool> held = held_parameters(process);
  ParameterList piled;
  for (ParameterId id = 0; id < held.size(); ++id) {
    const Parameter& each = process.parameters[id];
    if (!held[id] && each.updated && each.clearings == 0 && each.gradients >= kFewestPiledUp && !each.is_sharded)
      piled.push_back(id);
  }
  std::erase_if(piled, [&](ParameterId id) { return !ledger::ledger_of(job).of(process).piled_up.contains(id); });
  if (piled.empty() || process.steps.empty()) return;
  const uint32_t last = process.parameters[piled[0]].last_gradient;
  StackId read = first_read(ValueGraph::leading_to(process, last), last, piled[0]);
  if (read == 0) return;
  const ModuleId network = process.root_of(process.parameters[piled[0]].module);
  while (network != 0 && process.code.has_module(read, network)) read = process.code.caller(read);
  result.add_about_parameters(process, describe(process, PiledUpGradients{piled, read}));
}

}  // namespace

template <>
RuleResult check<FindingKind::OptimizerMismatch>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result = find_not_stepped(job);
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    const auto groups = unapplied_by_origin(*process);
    std::optional<UnappliedExplainer> explainer;
    const auto explain = [&](ParameterId id) {
      return (explainer ? *explainer : explainer.emplace(*process)).explain(id);
    };
    for (const auto& [origin, parameters] : groups) {
      for (Finding& finding : explanations.get(*process, origin, [&, id = parameters[0]] { return explain(id); })) {
        finding.parameters = process->names(parameters);
        account_for_wrong_model(*process, finding);
        result.add_about_parameters(*process, std::move(finding), {.same_parameters = true});
      }
    }
  }
  note_piled_up(job, result);
  result.add_all(on_each_kind_of_rank(job, "unregistered weights and stale copies", find_loose_leaves));
  result.add_all(on_each_kind_of_rank(job, "unregistered weights and stale copies", find_stale_copies));
  if (job.processes[0]->step_count > 0) result.cover("missing or unapplied gradients");
  return result;
}

}  // namespace gradblame
