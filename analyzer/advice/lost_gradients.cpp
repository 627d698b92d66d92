#include "analyzer/advice/lost_gradients.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/advice/frameworks.h"
#include "analyzer/advice/remedies.h"
#include "analyzer/advice/settings.h"
#include "analyzer/model/expressions.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

bool lies_in_library(const LostGradient& lost) {
  const Frame* frame = lost.cut.cause.site.location();
  return frame != nullptr && frame->origin == Origin::Library;
}

std::string line_of(const Process& process, Site site) {
  process.code.quote(site);
  const Frame* frame = site.location();
  return frame != nullptr && frame->source.contains(frame->line) ? frame->source.at(frame->line) : "";
}

std::string freezing(const Process& process, const LostGradient& lost) {
  // A C++ module has no requires_grad_. Only its parameters have.
  const std::string expression = expression_for(process, lost.parameters);
  const std::string how =
      python_or_cpp(process, "them with " + (expression.empty() ? "" : expression + "."), "each of them with ");
  return say(process, process.reducers.empty() ? "freeze {0}{freeze}" : "freeze {0}{freeze} before {wrapping}", {how});
}

// Nobody means these, so no way of putting up with them is offered.
bool is_accident(const LostGradient& lost) {
  using enum Remedy;
  return std::ranges::count(std::array{UndoChange, LetErrorThrough, CopyIntoMember, ReplaceModule, CallOnBothSides},
                            lost.cut.remedy) > 0;
}

std::vector<std::string> mends_and_freezing(const Process& process, const LostGradient& lost) {
  std::vector<std::string> fixes = mends(process, lost);
  if (is_accident(lost)) return fixes;
  const bool is_removable = !lost.reaches_loss && !lies_in_library(lost);
  fixes.push_back(fmt::format("if they are not meant to learn, {}{}", is_removable ? "remove them, or " : "",
                              freezing(process, lost)));
  return fixes;
}

uint32_t holder_of(const Process& process, ParameterId id) {
  for (const auto& [number, optimizer] : process.optimizers) {
    if (has_parameter(process.list(optimizer.held), id)) return number;
  }
  return 0;
}

// A backward that does reach the parameter: from another line than `own`, or else from the same in another step or
// rank.
struct Reached {
  std::string by_other_line{};
  bool at_times = false;
};

Reached reached_elsewhere(const Job& job, const Process& process, const Backward& own, ParameterId id) {
  Reached reached;
  for (const auto& other : job.processes) {
    const std::optional<ParameterId> same = other->parameter_named(process.parameters[id].name);
    if (!same || other->parameters[*same].gradients == 0) continue;
    reached.at_times = true;
    for (const uint32_t index : {other->parameters[*same].first_gradient, other->parameters[*same].last_gradient}) {
      const StackId stack = other->backwards[index].stack;
      if (other->code.line_key(stack) != process.code.line_key(own.stack))
        reached.by_other_line = other->site(stack).brief();
    }
  }
  return reached;
}

void advise_without_search(const Job& job, const Process& process, const Backward& backward, const std::string& search,
                           const LostGradient& lost, Finding& finding) {
  const CauseKind cause = lost.cut.cause.kind;
  const uint32_t holder = holder_of(process, lost.parameters[0]);
  const ParameterList& reached = process.list(backward.reached);
  const uint32_t neighbours_holder = reached.empty() ? 0 : holder_of(process, reached[0]);
  const bool has_own_optimizer = holder != 0 && neighbours_holder != 0 && neighbours_holder != holder;
  const Reached elsewhere = reached_elsewhere(job, process, backward, lost.parameters[0]);
  const auto remark = [&](std::string text) { finding.remarks.push_back(std::move(text)); };
  finding.fixes = mends(process, lost);
  if (cause == CauseKind::ParameterReplaced || is_accident(lost)) return;
  if (cause == CauseKind::Branch) {
    remark(
        "Which parameters are used changes between steps or ranks, so find_unused_parameters is needed here, and hides "
        "no bug.");
    finding.needs_search = true;
    finding.fixes.insert(finding.fixes.begin(), search);
  } else if (!elsewhere.by_other_line.empty() || (has_own_optimizer && cause != CauseKind::NeverCalled)) {
    finding.cut_intent = CutIntent::Meant;
    remark(elsewhere.by_other_line.empty()
               ? "They have an optimizer of their own, as in a GAN, so this looks intended: keep it."
               : fmt::format("The backward at {} does reach them, so this looks intended: keep it.",
                             elsewhere.by_other_line));
    finding.fixes = {python_or_cpp(process, "wrap each network that has its own loss in a DDP of its own",
                                   "give each network that has its own loss a reducer of its own"),
                     search};
  } else if (cause == CauseKind::RequiresGradOff) {
    finding.fixes = {say(process, "freeze them before {wrapping}, so that {ddp} does not wait for them"),
                     fmt::format("if they must be frozen later, {} after that, or {}",
                                 python_or_cpp(process, "wrap the model anew", "build a new reducer"), search)};
  } else if (holder == 0 && !process.optimizers.empty()) {
    remark(
        say(process,
            "No optimizer holds them, so they seem not meant to learn; but {ddp} waits for all that requires grad."));
    finding.cut_intent = CutIntent::Meant;
    finding.fixes = {freezing(process, lost)};
  } else if (elsewhere.at_times) {
    finding.cut_intent = CutIntent::Meant;
    remark("They do get gradients in other steps or on other ranks.");
    finding.fixes.insert(finding.fixes.begin(), "if they are meant to rest here, " + search);
  } else if (lost.may_be_used_later) {
    finding.fixes = {"if no batch is meant to use them, do not build them, or " + freezing(process, lost),
                     "if other batches do use them, " + search};
    if (lost.is_chosen_by_values) std::swap(finding.fixes[0], finding.fixes[1]);
    if (lost.cut.remedy == Remedy::MeetCondition)
      finding.fixes.insert(finding.fixes.begin(), mends(process, lost).at(0));
  } else {
    remark(say(process, "find_unused_parameters{on} would only silence the error: they would still not learn."));
    finding.fixes = mends_and_freezing(process, lost);
  }
}

}  // namespace

std::vector<std::string> mends(const Process& process, const LostGradient& lost) {
  const CauseKind cause = lost.cut.cause.kind;
  const bool is_the_callers_choice = cause == CauseKind::ReentrantCheckpoint || cause == CauseKind::ParameterReplaced;
  if (cause == CauseKind::RequiresGradOff) return {thawing(process, lost.parameters, lost.cut.cause.site)};
  if (!lies_in_library(lost) || is_the_callers_choice) return {fix_for(process, lost.cut)};
  if (std::vector<std::string> settings = library_settings(process, lost); !settings.empty()) return settings;
  if (lost.cut.remedy == Remedy::UndoChange || lost.cut.remedy == Remedy::SwitchToTraining)
    return {fix_for(process, lost.cut)};
  if (lost.cut.remedy == Remedy::CallOnBothSides)
    return {"make the condition come out the other way, by the setting that it tests",
            "or " + fix_for(process, lost.cut)};
  if (cause == CauseKind::OutputDropped) return {"if the library returns this result, use it in the loss"};
  for (const Evidence& evidence : lost.cut.story) {
    if (evidence.role != Role::Guard || cause != CauseKind::NeverCalled) continue;
    const std::string line = line_of(process, evidence.site);
    return {fmt::format("to train them, give the library the argument or setting that `{}` tests",
                        line.substr(std::min(line.find_first_not_of(' '), line.size())))};
  }
  if (cause == CauseKind::NeverCalled)
    return {"if they are meant to learn, look for a setting, or a replaced forward, that makes the model pass them by"};
  if (cause == CauseKind::Branch) return {};
  return {"call a variant of the library's function that keeps the graph, or compute this part with ops of your own",
          "or " + fix_for(process, lost.cut)};
}

void advise_optimizer(const Process& process, const LostGradient& lost, Finding& finding) {
  if (searches_for_unused(process))
    finding.remarks.emplace_back(
        say(process, "find_unused_parameters{on} hides this: without it {ddp} would have raised an error."));
  finding.fixes = mends_and_freezing(process, lost);
}

void advise_reducer(const Job& job, const Process& process, const Reduction& reduction, const LostGradient& lost,
                    Finding& finding) {
  if ((reduction.flags & flag::kFindUnused) != 0) {
    finding.remarks = {
        "find_unused_parameters is on, but it looks from the forward's outputs, which do depend on them."};
    finding.fixes = mends(process, lost);
    finding.fixes.emplace_back("do not return from forward what the loss does not use, or detach it there");
    return;
  }
  const std::string search = fmt::format(
      "{}set {}", (reduction.flags & flag::kStaticGraph) != 0 ? say(process, "drop {static_graph} and ") : "",
      find_unused_setting(process, process.reducers.at(reduction.reducer).built_at, true));
  advise_without_search(job, process, process.backwards[reduction.last_backward], search, lost, finding);
}

}  // namespace gradblame
