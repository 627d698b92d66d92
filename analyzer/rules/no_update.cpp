// An optimizer steps on a gradient that is not zero, and the parameter stays the same in every step.
#include <fmt/core.h>

#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/rule.h"
#include "analyzer/rules/values/over_ranks.h"

namespace gradblame {
namespace {

// A warm-up's first rate is zero, and its next few may be too small to show.
constexpr uint64_t kFewestAtZeroRate = 4, kFewestRoundedAway = 8;
constexpr Ordinal kLongestSetUp = 2'000'000;
constexpr const char* kKeepFloat32 = "keep the trained weights in float32, and run the forward under autocast";

const Optimizer* stepper_of(const Process& process, ParameterId id) {
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.steps > 0 && has_parameter(process.list(optimizer.held), id)) return &optimizer;
  }
  return nullptr;
}

// By parameter, where the program's own line last cast it.
std::map<ParameterId, StackId> casts_of(const Process& process) {
  std::map<ParameterId, StackId> casts;
  const Ordinal end = process.backwards.empty() ? process.trace.end() : process.backwards[0].begin;
  process.trace.visit(1, std::min(end, kLongestSetUp), [&](Ordinal, const Event& event) {
    if (event.kind != Kind::Op || event.inputs.empty() || event.outputs.empty() ||
        event.outputs[0].id == event.inputs[0].id || process.trace.text(event.name) != "aten::to")
      return;
    const Meaning* meaning = process.meaning(event.inputs[0].id);
    if (meaning == nullptr || !process.code.has_file(event.stack, "/nn/modules/module.py")) return;
    const std::vector<Call> calls = process.code.calls(event.stack);
    const auto own = std::ranges::find(calls, Origin::User, &Call::origin);
    const syntax::Expression line = own != calls.end() ? process.code.code_at(own->stack) : syntax::Expression();
    if (line.call({"half", "bfloat16"}) != nullptr || line.argument("dtype") != nullptr ||
        line.reads_attribute({"float16", "bfloat16", "half", "kHalf", "kFloat16", "kBFloat16"}))
      casts[meaning->parameters[0]] = own->stack;
  });
  return casts;
}

Cause blame_type(const Process& process, const std::map<ParameterId, StackId>& casts, ParameterId id,
                 const Optimizer& optimizer) {
  const char* type = (process.parameters[id].values.first_classes & Operand::kHalf) != 0 ? "float16" : "bfloat16";
  if (const auto cast = casts.find(id); cast != casts.end())
    return {CauseKind::RoundedAway, fmt::format("They are cast to {} here", type), process.site(cast->second)};
  return {CauseKind::RoundedAway, fmt::format("This {} is given them in {}", optimizer.type, type),
          process.site(optimizer.built_at)};
}

void explain_refused_unscaling(const Process& process, RuleResult& result) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || !tells_of(failure->message, TorchError::HalfUnscaled)) return;
  const std::map<ParameterId, StackId> casts = casts_of(process);
  for (const auto& [number, optimizer] : process.optimizers) {
    for (const ParameterId id : process.list(optimizer.held)) {
      const Parameter& parameter = process.parameters[id];
      if ((parameter.values.first_classes & Operand::kHalf) == 0 || parameter.gradients == 0) continue;
      result.add_about_parameters(process,
                                  {.kind = FindingKind::NoUpdate,
                                   .message = "cannot be stepped through GradScaler",
                                   .context = "It refuses to unscale gradients in float16.",
                                   .parameters = {parameter.name},
                                   .step = process.step_count + 1,
                                   .cause = blame_type(process, casts, id, optimizer),
                                   .story = {{Role::Failed, "It fails here", process.site(failure->stack)}},
                                   .fixes = {std::string(kKeepFloat32) + "; frozen ones may stay in float16"}});
    }
  }
}

// As in `{"params": ..., "lr": 0}`, which is one way to freeze.
bool writes_zero_rate(const Process& process) {
  const auto is_zero_rate = [](const syntax::Expression& each) { return each.label == "lr" && each.is_zero(); };
  for (const syntax::Outline* outline : process.code.users_outlines()) {
    for (const syntax::Statement& statement : outline->statements()) {
      const syntax::Expression* argument = statement.value.argument("lr");
      if ((argument != nullptr && argument->is_zero()) || std::ranges::any_of(statement.value.entries, is_zero_rate) ||
          (statement.value.is_zero() && std::ranges::count(statement.targets, "lr", &syntax::Access::key) > 0))
        return true;
    }
  }
  return false;
}

void explain_zero_rate(const Process& process, const Optimizer& optimizer, bool others_move, Finding& finding) {
  if (optimizer.scheduled_at != 0 && !others_move) {
    finding.cause = {CauseKind::ZeroLearningRate, "Under this schedule their rate is zero in every step",
                     process.site(optimizer.scheduled_at)};
    finding.story = {{Role::Optimizer, "It multiplies the rate that is set here", process.site(optimizer.built_at)}};
    finding.fixes = {
        "check the number of steps that it is given, which must be above zero, and that its step() is called after "
        "each of the optimizer's; a warm-up that is stepped once an epoch spends the first at zero"};
  } else {
    finding.cause = {CauseKind::ZeroLearningRate,
                     fmt::format("Their rate in this {} is zero in every step", optimizer.type),
                     process.site(optimizer.built_at)};
    finding.fixes = {"check the rate that it is given, and any code that sets it later, for a whole-number division",
                     say(process, "or, if they are meant to stay as they are, freeze them with {freeze}")};
  }
  if (others_move && writes_zero_rate(process)) finding.severity = Severity::Note;
}

}  // namespace

template <>
RuleResult check<FindingKind::NoUpdate>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  for (const auto& process : job.processes) explain_refused_unscaling(*process, result);
  const std::vector<ValuesOverRanks> all = values_over_ranks(job);
  const bool others_move = std::ranges::any_of(all, &ValuesOverRanks::has_moved);
  std::map<const Process*, std::map<ParameterId, StackId>> casts;
  for (const ValuesOverRanks& each : all) {
    const Process& process = *each.process;
    const ParameterValues& values = each.parameter().values;
    if (each.has_moved || values.digest == 0 || !each.had_usable_gradient || values.steps < kFewestAtZeroRate ||
        process.backwards.back().is_non_finite())
      continue;
    const Optimizer* optimizer = stepper_of(process, each.id);
    const uint64_t at_some_rate = values.steps - values.steps_at_zero_rate;
    // A device may not have told yet of a move in the last steps.
    if (optimizer == nullptr || (at_some_rate > 0 && at_some_rate < kFewestRoundedAway + process.values_lag)) continue;
    Finding finding{.kind = FindingKind::NoUpdate,
                    .severity = Severity::Warning,
                    .message = fmt::format("stayed the same through all {}", counted(values.steps, "step")),
                    .context = "The gradients are not zero, and nothing is raised.",
                    .ranks = each.ranks,
                    .parameters = {each.parameter().name},
                    .focus = {.backward = each.parameter().first_gradient},
                    .only_changes_values = true};
    if (at_some_rate == 0) {
      explain_zero_rate(process, *optimizer, others_move, finding);
    } else if ((values.first_classes & (Operand::kHalf | Operand::kBFloat)) != 0) {
      if (!casts.contains(&process)) casts[&process] = casts_of(process);
      finding.cause = blame_type(process, casts[&process], each.id, *optimizer);
      finding.cause.label += ", where each update is too small for their size, and is rounded away";
      finding.fixes = {kKeepFloat32, "or use an optimizer with Kahan summation or stochastic rounding"};
    } else if (!others_move) {  // Else it may be a bias that cancels out, whose gradient is only rounding error.
      finding.cause = {CauseKind::RoundedAway, fmt::format("The steps of this {} change nothing", optimizer->type),
                       process.site(optimizer->built_at)};
      finding.fixes = {"check that its rate, and any limit for clipping, are not so small that the update is lost"};
    } else {
      continue;
    }
    // The rest of a warm-up lies beyond a run that was ended early.
    if (optimizer->scheduled_at != 0 && process.ended_by != EndedBy::Itself) finding.severity = Severity::Note;
    finding.cause.ranks = each.ranks;
    result.add_about_parameters(process, std::move(finding), {.same_parameters = true});
  }
  return result;
}

}  // namespace gradblame
