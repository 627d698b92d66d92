#include "analyzer/rules/findings.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "analyzer/advice/edits.h"
#include "analyzer/rules/annotations.h"
#include "analyzer/stacks/native_stacks.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

bool same_line(const Site& left, const Site& right) {
  const Frame *one = left.location(), *other = right.location();
  if (one == nullptr || other == nullptr) return one == other;
  const auto base_name = [](const std::string& path) { return path.substr(path.rfind('/') + 1); };
  return one->line == other->line && base_name(one->file) == base_name(other->file) &&
         (one->line != 0 || one->function == other->function);
}

void add_missing(std::vector<int>& to, const std::vector<int>& from) {
  for (const int rank : from) {
    if (const auto place = std::ranges::lower_bound(to, rank); place == to.end() || *place != rank)
      to.insert(place, rank);
  }
}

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

// These are known from events that are always recorded.
bool needs_no_ops(const Process& process, const Finding& finding) {
  using enum CauseKind;
  if (finding.kind == FindingKind::RankDivergence && process.trace.observed(trace::Observation::Branches)) return true;
  return std::ranges::count(std::array{Exception, Killed, OutOfMemory, SizeMismatch, RootMismatch, ModelMismatch,
                                       Setting, RequiresGradOff, UnfrozenAfterWrap, ZeroLearningRate, RoundedAway},
                            finding.cause.kind) > 0;
}

// Where --light left the ops out, a rule would take their absence for evidence.
void withhold_unfounded_blame(const Process& process, Finding& finding) {
  const bool has_ops = finding.focus.backward && *finding.focus.backward < process.backwards.size()
                           ? process.backwards[*finding.focus.backward].has_ops()
                           : finding.step == 0 || process.has_ops_in(finding.step);
  if (has_ops || needs_no_ops(process, finding)) return;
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

}  // namespace

std::string subject_of(const Job& job, const std::vector<std::string>& names) {
  const std::vector<std::string> folded = job.spoken(names);
  const bool is_plain = folded.size() == names.size() && names.size() <= 3;
  return listed(folded, 3) + (is_plain ? "" : " (" + counted(names.size(), "parameter") + ")");
}

void Findings::add(const Process& process, Finding finding) { insert(process, std::move(finding), false); }
void Findings::add_about_parameters(const Process& process, Finding finding) {
  insert(process, std::move(finding), true);
}

void Findings::insert(const Process& process, Finding finding, bool needs_subject) {
  withhold_unfounded_blame(process, finding);
  if (finding.ranks.empty()) finding.ranks = {process.rank};
  if (finding.cause.ranks.empty()) finding.cause.ranks = {process.rank};
  const auto same = std::find_if(findings_.begin(), findings_.end(), [&](const Finding& known) {
    return known.kind == finding.kind && known.severity == finding.severity && known.cause.kind == finding.cause.kind &&
           same_line(known.cause.site, finding.cause.site);
  });
  const auto index = static_cast<size_t>(same - findings_.begin());
  accounted_for_.insert(finding.accounts_for.begin(), finding.accounts_for.end());
  std::vector<std::string> parameters = std::exchange(finding.parameters, {});
  const std::vector<int> ranks = std::exchange(finding.ranks, {}), culprits = std::exchange(finding.cause.ranks, {});
  if (same == findings_.end()) {
    finding.focus.process = job_.index_of(process);
    findings_.push_back(std::move(finding));
    needs_subject_.push_back(needs_subject);
  }
  Finding& known = findings_[index];
  add_missing(known.ranks, ranks);
  add_missing(known.cause.ranks, culprits);
  if (known.parameters == parameters) return;
  for (std::string& name : parameters) {
    if (findings_by_parameter_[name].insert(index).second) known.parameters.push_back(std::move(name));
  }
}

void Findings::apply(void (*rule)(const Job&, Findings&), std::vector<FindingKind> possible_causes) {
  possible_causes_ = std::move(possible_causes);
  rule(job_, *this);
}

bool Findings::is_explained(uint64_t by_step) const {
  return std::ranges::any_of(findings_, [&](const Finding& each) {
    return each.severity == Severity::Error && !each.only_changes_values && each.step <= by_step &&
           std::ranges::count(possible_causes_, each.kind) > 0;
  });
}

bool Findings::has_found(FindingKind kind) const { return std::ranges::count(findings_, kind, &Finding::kind) > 0; }

bool Findings::blames_parameter(const std::string& name) const {
  if (accounted_for_.contains(name)) return true;
  const auto found = findings_by_parameter_.find(name);
  return found != findings_by_parameter_.end() &&
         std::ranges::any_of(found->second, [&](size_t index) { return findings_[index].severity != Severity::Note; });
}

bool Findings::blames_line(const Site& site) const {
  return site.location() != nullptr && std::any_of(findings_.begin(), findings_.end(), [&](const Finding& each) {
           return each.severity != Severity::Note && same_line(each.cause.site, site);
         });
}

std::vector<Finding> Findings::finish() && {
  for (size_t index = 0; index < findings_.size(); ++index) {
    Finding& finding = findings_[index];
    const Process& process = *job_.processes.at(finding.focus.process);
    apply_annotations(process, finding);
    explain_missing_lines(process.code, finding);
    quote_lines(job_, finding);
    if (finding.severity != Severity::Note) finding.edit = edit_for(process, finding);
    if (needs_subject_[index]) finding.message = subject_of(job_, finding.parameters) + " " + finding.message;
    std::vector<std::string> where;
    if (job_.world_size() > 1) where.push_back(rank_phrase(finding.ranks));
    if (finding.step > 0) where.push_back(fmt::format("step {}", finding.step));
    if (!where.empty()) finding.context = join(where, ", ") + (finding.context.empty() ? "." : ". ") + finding.context;
  }
  std::stable_sort(findings_.begin(), findings_.end(), [](const Finding& left, const Finding& right) {
    return std::pair(left.severity, left.step) < std::pair(right.severity, right.step);
  });
  for (size_t index = 1; index < findings_.size(); ++index) {
    if (std::optional<Edit>& edit = findings_[index].edit; edit && edit->obstacle.empty())
      edit->obstacle = "`gradblame fix` mends only the first finding";
  }
  return std::move(findings_);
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

std::string likeness_of(const Process& process, const Backward& backward, const ParameterList& parameters) {
  return fmt::format("{} {} {} {}", backward.step, backward.end - backward.begin, process.code.line_key(backward.stack),
                     join(process.names(parameters), " "));
}

}  // namespace gradblame
