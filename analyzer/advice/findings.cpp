#include "analyzer/advice/findings.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/advice/annotations.h"
#include "analyzer/advice/edits.h"
#include "analyzer/advice/frameworks.h"
#include "analyzer/advice/libraries.h"
#include "analyzer/stacks/native_stacks.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

void explain_missing_lines(const Code& code, Finding& finding) {
  const Frame* frame = finding.cause.site.location();
  if (code.native() == nullptr || frame == nullptr || frame->source.contains(frame->line)) return;
  for (const auto& [file, problem] : code.native()->problems()) {
    if (code.display_path(file) == frame->file) finding.remarks.push_back(problem);
  }
}

// A story may show the lines of other ranks. Nearly always they are in the same files as those of the first few.
void quote_lines(const Job& job, Finding& finding) {
  constexpr size_t kMostOtherRanks = 8;
  std::vector<Site*> sites = {&finding.cause.site};
  if (finding.victim) sites.push_back(&*finding.victim);
  for (Evidence& evidence : finding.story) sites.push_back(&evidence.site);
  for (Site* site : sites) {
    bool is_done = job.processes[finding.focus.process]->code.quote(*site);
    for (size_t other = 0; !is_done && other < std::min(job.processes.size(), kMostOtherRanks); ++other)
      is_done = job.processes[other]->code.quote(*site);
  }
}

// These leave no mark but in the ops, and so are first seen in a sample of steps.
bool may_have_begun_unseen(const Process& process, const Finding& finding) {
  constexpr uint64_t kStepsToSeeOne = 2;
  const bool is_only_in_ops = finding.kind == FindingKind::DeadLossTerm ||
                              (finding.kind == FindingKind::InplaceModification && finding.only_changes_values);
  return is_only_in_ops && finding.step > kStepsToSeeOne && !process.has_ops_in(finding.step - kStepsToSeeOne);
}

// A spike is looked up in the curves, and so is numbered as they are.
std::string step_phrase(const Process& process, const Finding& finding) {
  const uint64_t count = finding.kind == FindingKind::GradientSpike ? finding.step : process.own_count(finding.step);
  return fmt::format("step {}", finding.step) +
         (count != finding.step ? fmt::format(" ({} by the optimizer's own count)", count) : "");
}

}  // namespace

std::string subject_of(const Job& job, const std::vector<std::string>& names) {
  constexpr size_t kMostListed = 3;
  const std::vector<std::string> folded = job.spoken(names);
  const bool is_plain = folded.size() == names.size() && names.size() <= kMostListed;
  return listed(folded, kMostListed) + (is_plain ? "" : " (" + counted(names.size(), "parameter tensor") + ")");
}

Finding finding_from(const Job& job, const Process& process, size_t backward, FindingKind kind,
                     const LostGradient& lost) {
  Finding finding{.kind = kind,
                  .parameters = process.names(lost.parameters),
                  .step = process.backwards[backward].step,
                  .cause = lost.cut.cause,
                  .trails = lost.trails,
                  .story = lost.cut.story,
                  .remarks = lost.remarks,
                  .focus = {.backward = backward, .cause = lost.blamed_op},
                  .open_question = lost.open_question};
  const bool is_only_cut = lost.regained.size() >= lost.parameters.size() ||
                           (lost.cut.remedy == Remedy::KeepTensorInLoss &&
                            std::ranges::count(lost.cut.story, Role::LaterCut, &Evidence::role) == 0);
  finding.cuts_way_to_loss = lost.reaches_loss;
  finding.is_mended_by_caller = lost.cut.remedy == Remedy::UndoChange ||
                                (lost.cut.cause.site.location() != nullptr && !library_settings(process, lost).empty());
  if (is_only_cut) finding.cut_intent = CutIntent::Accident;
  if (lost.cut.remedy == Remedy::EnableGradInClosure) finding.cut_intent = CutIntent::Meant;
  if (lost.regained.size() == lost.parameters.size()) {
    finding.remarks.emplace_back(lost.regained.size() == 1 ? "Without this cut the loss would reach it."
                                                           : "Without this cut the loss would reach all of them.");
  } else if (!lost.regained.empty()) {
    finding.remarks.push_back(
        fmt::format("Without this cut the loss would reach {}.", subject_of(job, process.names(lost.regained))));
  }
  return finding;
}

void ask_for_ops(const Process& process, Finding& finding) {
  finding.cause = {.label = "The ops of this step were not recorded", .ranks = std::move(finding.cause.ranks)};
  if (finding.kind != FindingKind::RankDivergence) finding.story.clear();
  finding.trails.clear();
  finding.remarks.clear();
  finding.focus.cause = 0;
  const bool is_on_device = std::ranges::any_of(
      process.backwards, [](const Backward& each) { return (each.flags & flag::kUnreadResult) != 0; });
  finding.fixes = {"for the line, run again without --light"};
  if (is_on_device && !finding.rerun_option.empty())
    finding.fixes[0] += fmt::format(", and with `{}`", finding.rerun_option);
}

void complete(const Job& job, Finding& finding, bool is_about_parameters) {
  const Process& process = *job.processes.at(finding.focus.process);
  apply_annotations(process, finding);
  explain_missing_lines(process.code, finding);
  advise_on_library(finding);
  quote_lines(job, finding);
  if (finding.severity != Severity::Note && !finding.has_no_edit) finding.edit = edit_for(process, finding);
  if (finding.begins_late && finding.edit && finding.edit->doubt.empty())
    finding.edit->doubt = "it also changes the earlier steps, which did not have this fault";
  if (may_have_begun_unseen(process, finding))
    finding.remarks.emplace_back("It may have begun earlier: --light left out the ops of the steps before.");
  if (is_about_parameters) finding.message = subject_of(job, finding.parameters) + " " + finding.message;
  std::vector<std::string> where;
  if (job.world_size() > 1) where.push_back(rank_phrase(finding.ranks));
  if (finding.step > 0) where.push_back(step_phrase(process, finding));
  if (!where.empty()) finding.context = join(where, ", ") + (finding.context.empty() ? "." : ". ") + finding.context;
}

}  // namespace gradblame
