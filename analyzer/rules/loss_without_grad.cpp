// Backward was called on a tensor whose graph reaches no parameter.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/causes/dropped.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

bool was_refused(const Backward& backward) {
  return backward.failed() && tells_of(backward.error, TorchError::NoGradFn);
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

using Groups = std::vector<LostGradient>;

bool is_frozen(const LostGradient& lost) { return lost.cut.cause.kind == CauseKind::RequiresGradOff; }

template <class Wanted>
Groups those(const Groups& groups, Wanted wanted) {
  Groups found;
  std::copy_if(groups.begin(), groups.end(), std::back_inserter(found), wanted);
  return found;
}

// One loss is one finding: the group that ranks highest is the cause, and the others are told beside it.
template <class Rank>
LostGradient merged(const Groups& groups, Rank rank, const char* label_of_others) {
  constexpr size_t kMostTold = 4;
  const auto first = std::max_element(groups.begin(), groups.end(),
                                      [&](const auto& left, const auto& right) { return rank(left) < rank(right); });
  LostGradient whole = *first;
  for (const LostGradient& other : groups) {
    if (&other == &*first) continue;
    whole.parameters.insert(whole.parameters.end(), other.parameters.begin(), other.parameters.end());
    if (whole.cut.story.size() < kMostTold && other.cut.cause.site.location() != nullptr)
      whole.cut.story.push_back({Role::ParallelCut, label_of_others, other.cut.cause.site});
  }
  return whole;
}

std::optional<LostGradient> root_cause(const Job& job, const Process& process, size_t index) {
  ParameterList all;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    if (!process.parameters[id].is_buffer && !process.parameters[id].replaced) all.push_back(id);
  }
  std::set<ParameterId> held;
  for (const auto& [number, optimizer] : process.optimizers)
    held.insert(process.list(optimizer.held).begin(), process.list(optimizer.held).end());
  const auto is_held = [&](const LostGradient& lost) {
    return held.empty() || std::any_of(lost.parameters.begin(), lost.parameters.end(),
                                       [&](ParameterId id) { return held.contains(id); });
  };
  const auto by_suspicion = [&](const LostGradient& lost) {
    return std::tuple(is_held(lost), lost.cut.cause.kind != CauseKind::Unknown, UINT32_MAX - lost.doubt,
                      lost.blamed_op);
  };
  const Groups groups = explain_lost_gradients(job, process, index, all);
  // Layers that are frozen beside a real cut are frozen on purpose.
  const Groups cut = those(groups, [](const LostGradient& lost) { return lost.reaches_loss && !is_frozen(lost); });
  const Groups frozen = those(groups, [](const LostGradient& lost) { return lost.reaches_loss && is_frozen(lost); });
  if (std::any_of(cut.begin(), cut.end(), is_held) ||
      (!cut.empty() && std::none_of(frozen.begin(), frozen.end(), is_held)))
    return merged(cut, by_suspicion, "Other parameters are cut off here");
  if (!process.backwards[index].failed() && std::none_of(frozen.begin(), frozen.end(), is_held)) return std::nullopt;
  const Groups left_out = those(groups, [&](const LostGradient& lost) {
    return (lost.cut.cause.kind == CauseKind::NeverCalled || lost.cut.cause.kind == CauseKind::OutputDropped) &&
           !held.empty() && is_held(lost) && process.parameters[lost.parameters[0]].gradients == 0;
  });
  const bool has_trained = std::any_of(process.backwards.begin(), process.backwards.end(),
                                       [](const Backward& each) { return each.reached != 0; });
  const auto by_time = [](const LostGradient& lost) { return lost.blamed_op; };
  if (!frozen.empty() && (left_out.empty() || has_trained)) {
    LostGradient whole = merged(frozen, by_time, "The others were frozen here");
    const ParameterList& last = std::ranges::max_element(frozen, {}, by_time)->parameters;
    whole.cut.cause.label =
        fmt::format("{} {} {} here", subject_of(job, process.names(last)), last.size() == 1 ? "is" : "are",
                    whole.blamed_op != 0 ? "frozen" : "created frozen");
    return whole;
  }
  if (std::optional<LostGradient> constant = explain_constant_loss(job, process, index, groups)) return constant;
  if (!left_out.empty()) return merged(left_out, by_time, "Other trainable parameters stay out of the loss here");
  return LostGradient{
      .cut = {{.label = "No parameter's value was seen to flow into this loss"},
              Remedy::ComputeLossFromModel,
              {{Role::Backward, "Backward is called here", process.site(process.backwards[index].stack)}}}};
}

std::vector<Finding> explain(const Job& job, const Process& process, size_t index) {
  const std::optional<LostGradient> lost = root_cause(job, process, index);
  if (!lost) return {};
  const Backward& backward = process.backwards[index];
  Finding finding = finding_from(job, process, index, FindingKind::LossWithoutGrad, *lost);
  finding.severity = backward.failed() ? Severity::Error : Severity::Warning;
  finding.message = fmt::format("the loss of the backward at {} has no gradient path to any parameter",
                                process.site(backward.stack).brief());
  finding.context = backward.failed()
                        ? "PyTorch stopped there with \"does not require grad and does not have a grad_fn\"."
                        : "Nothing is raised, because the loss itself requires grad, and nothing learns.";
  if (backward.failed()) finding.remarks.emplace_back("Setting requires_grad on the loss would only hide this.");
  finding.fixes = mends(process, *lost);
  if (finding.fixes.empty()) finding.fixes = {"compute the loss from a part of the model that is trainable"};
  return {finding};
}

}  // namespace

template <>
RuleResult check<FindingKind::LossWithoutGrad>(const Job& job) {
  RuleResult result;
  if (job.hides_training()) result.cover("failed backwards");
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
      result.add(*process, std::move(finding));
    }
  }
  return result;
}

}  // namespace gradblame
