// A loss, gradient or weight became NaN or Inf, and no scaler or guard dropped that step.
#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/model/ending.h"
#include "analyzer/rules/rule.h"
#include "analyzer/rules/values/non_finite_causes.h"

namespace gradblame {
namespace {

constexpr size_t kMostRanksExplained = 16;

std::string consequence(const Job& job, const Onset& onset) {
  const Process& process = *onset.process;
  switch (onset.harm) {
    case Onset::Harm::Weights:
      return fmt::format("After the step at {}, {} {} not finite.", process.site(onset.spoiler->stack).brief(),
                         subject_of(job, process.names(onset.spoiled)), onset.spoiled.size() == 1 ? "is" : "are");
    case Onset::Harm::Stuck:
      return fmt::format("So it stays for all {} to the end of the run.",
                         counted(process.backwards.size() - onset.backward, "backward pass"));
    case Onset::Harm::Stopped:
      return fmt::format("The program then {}.", ending_phrase(process));
    case Onset::Harm::Guarded:
      return "The program keeps it from the weights, and takes no step after it.";
    case Onset::Harm::LossOnly:
      break;
  }
  return "The gradients stay finite, and the step is taken.";
}

// A rank that only received it knows no line, or only sees its optimizer apply an average that was bad already.
auto remoteness(const Finding& finding) {
  return std::tuple(finding.step, finding.cause.kind == CauseKind::OptimizerStep,
                    finding.cause.kind == CauseKind::Unknown);
}

}  // namespace

template <>
RuleResult check<FindingKind::NonFinite>(const Job& job) {
  RuleResult result;
  if (job.reads_values()) {
    result.cover("NaN and Inf");
  } else {
    result.skip("values (NaN, Inf, zero)");
  }
  if (!job.observed(trace::Observation::Values)) return result;
  std::vector<Onset> onsets;
  for (const auto& process : job.processes) {
    if (std::optional<Onset> onset = onset_of(*process)) onsets.push_back(std::move(*onset));
  }
  if (onsets.empty()) return result;
  std::ranges::stable_sort(onsets, {}, [](const Onset& each) {
    return std::tuple(each.harm == Onset::Harm::LossOnly, each.step, each.backward);
  });
  std::vector<Finding> explained;
  for (const Onset& onset : onsets) {
    if (explained.size() == kMostRanksExplained || onset.step != onsets[0].step) break;
    explained.push_back(explain_onset(onset));
  }
  const auto best = static_cast<size_t>(std::ranges::min_element(explained, {}, remoteness) - explained.begin());
  Finding finding = explained[best];
  for (size_t index = 0; index < onsets.size(); ++index) {
    const Finding& own = explained[std::min(index, explained.size() - 1)];
    const bool is_alike = onsets[index].step == onsets[0].step &&
                          (index < explained.size() || onsets[index].backward == onsets[best].backward) &&
                          remoteness(own) == remoteness(finding) &&
                          own.cause.site.brief() == finding.cause.site.brief();
    if (is_alike) finding.cause.ranks.push_back(onsets[index].process->rank);
    finding.ranks.push_back(onsets[index].process->rank);
  }
  finding.context = consequence(job, onsets[best]);
  if (finding.cause.ranks.size() < finding.ranks.size())
    finding.context = fmt::format("It begins on {}. {}", rank_phrase(finding.cause.ranks), finding.context);
  if (onsets[best].harm == Onset::Harm::LossOnly) finding.severity = Severity::Warning;
  finding.only_changes_values = std::ranges::none_of(onsets, [](const Onset& each) {
    return each.harm == Onset::Harm::Stopped || each.harm == Onset::Harm::Guarded || each.tested != 0;
  });
  result.add(*onsets[best].process, std::move(finding), {.stop_by_step = onsets[0].step});
  return result;
}

}  // namespace gradblame
