// A parameter gets gradients, but no optimizer holds that object and nothing else updates it.
#include <algorithm>
#include <set>

#include "analyzer/graph/gradient_ops.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/optimizers/parts.h"
#include "analyzer/rules/optimizers/unapplied.h"

namespace gradblame {
namespace {

// Setting a .grad to None runs no op, so the call is looked for between a backward and the step.
std::optional<Site> clearing_before(const Process& process, StackId step) {
  for (const Call& call : process.code.calls(step)) {
    if (call.origin != Origin::User) continue;
    const syntax::Outline& outline = process.code.outline(call.file_id);
    const syntax::Statement* own = outline.at(call.line);
    bool follows_backward = false;
    uint32_t line = 0;
    for (const syntax::Statement& each : outline.statements()) {
      if (own == nullptr || each.function != own->function || each.first >= own->first) continue;
      if (each.value.call({"backward", "manual_backward"}) != nullptr) {
        follows_backward = true;
        line = 0;
      } else if (follows_backward && each.value.call({"zero_grad"}) != nullptr) {
        line = each.first;
      }
    }
    if (line != 0) return process.site_at_line(call.stack, line);
  }
  return std::nullopt;
}

// Parameters whose every gradient was gone again when their optimizer stepped.
void check_cleared(const Process& process, RuleResult& result) {
  std::set<ListId> fed_lists;
  std::map<uint32_t, const Step*> last_steps;
  for (const Step& step : process.steps) {
    fed_lists.insert(step.with_gradient);
    last_steps[step.optimizer] = &step;
  }
  std::set<ParameterId> fed;
  for (const ListId list : fed_lists) fed.insert(process.list(list).begin(), process.list(list).end());
  for (const auto& [optimizer, step] : last_steps) {
    ParameterList cleared = process.list(step->trainable);
    std::erase_if(cleared, [&, before = step->ordinal](ParameterId id) {
      const Parameter& parameter = process.parameters[id];
      // FSDP1 gives no .grad to a parameter that lies wholly in another rank's shard.
      const bool may_lack_grad = parameter.is_sharded && !parameter.is_under_fsdp2;
      return fed.contains(id) || parameter.updated || may_lack_grad || parameter.gradients < 2 ||
             process.backwards[parameter.first_gradient].begin > before;
    });
    // Dropping some gradients is a way to freeze a layer for a while. Dropping all is a slip.
    if (cleared.empty() || step->with_gradient != 0 || step->step < 2) continue;
    Finding finding = unapplied_warning(
        process, cleared[0],
        {CauseKind::GradientCleared, "Their .grad is None again at this step", process.site(step->stack)},
        {"keep the order zero_grad(), backward(), step(): nothing may clear them between the last two"});
    finding.parameters = process.names(cleared);
    if (std::optional<Site> clearing = clearing_before(process, step->stack)) {
      finding.story.insert(finding.story.begin(), {Role::Optimizer, "so this step finds none", finding.cause.site});
      finding.cause = {CauseKind::GradientCleared, "They are cleared here, after the backward", std::move(*clearing)};
    }
    result.add_about_parameters(process, std::move(finding), {.stop_by_step = step->step});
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
  const auto has_gradients = [&](ParameterId id) { return process.parameters[id].gradients > 0; };
  for (const auto& [number, optimizer] : process.optimizers) {
    const ParameterList& held = process.list(optimizer.held);
    if (std::ranges::none_of(held, has_gradients) && process.site(optimizer.built_at).is_on_line_of(finding.cause.site))
      std::ranges::move(process.names(held), std::back_inserter(finding.accounts_for));
  }
}

// A target network is rightly moved by other means. Gradients that nobody reads only cost time and memory.
void note_piled_up(const Process& process, RuleResult& result) {
  constexpr uint64_t kFewestPiledUp = 3;
  const std::vector<bool> held = held_parameters(process);
  ParameterList piled;
  for (ParameterId id = 0; id < held.size(); ++id) {
    const Parameter& each = process.parameters[id];
    if (!held[id] && each.updated && each.clearings == 0 && each.gradients >= kFewestPiledUp && !each.is_sharded)
      piled.push_back(id);
  }
  if (piled.empty() || process.steps.empty() || !process.trace.observed(trace::Observation::GradientHistory)) return;
  const Parameter& first = process.parameters[piled[0]];
  const uint32_t last = first.last_gradient;
  for (const GradientOp& op :
       gradient_ops(process, process.backwards[last - std::min(last, 2U)].begin, process.trace.end()))
    std::erase_if(piled,
                  [&](ParameterId id) { return op.read.contains(id) || op.written.contains(id) || op.zeroes_other; });
  StackId read = piled.empty() ? 0 : first_read(ValueGraph::leading_to(process, last), last, piled[0]);
  if (read == 0) return;
  const ModuleId network = process.root_of(process.parameters[piled[0]].module);
  while (network != 0 && process.code.has_module(read, network)) read = process.code.caller(read);
  result.add_about_parameters(
      process, {.kind = FindingKind::OptimizerMismatch,
                .severity = Severity::Note,
                .message = "got gradients that pile up, and that nothing reads",
                .context = "Other code moves them, as it would a target network, so this only costs time and memory.",
                .parameters = process.names(piled),
                .cause = {CauseKind::NotInOptimizer, "They are used with grad mode on here", process.site(read)},
                .fixes = {say(process, "run this under {no_grad}, or freeze them with {freeze}")}});
}

}  // namespace

template <>
RuleResult check<FindingKind::OptimizerMismatch>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result = find_never_stepped(job);
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    check_cleared(*process, result);
    const auto groups = unapplied_by_origin(*process);
    std::optional<UnappliedExplainer> explainer;
    const auto explain = [&](ParameterId id) {
      return (explainer ? *explainer : explainer.emplace(*process)).explain(id);
    };
    for (const auto& [origin, parameters] : groups) {
      for (Finding& finding : explanations.get(origin, [&, id = parameters[0]] { return explain(id); })) {
        finding.parameters = process->names(parameters);
        account_for_wrong_model(*process, finding);
        result.add_about_parameters(*process, std::move(finding), {.same_parameters = true});
      }
    }
  }
  note_piled_up(*job.processes[0], result);
  result.add_all(find_loose_leaves(job));
  result.add_all(find_stale_copies(job));
  if (job.processes[0]->step_count > 0) result.cover("missing or unapplied gradients");
  return result;
}

}  // namespace gradblame
