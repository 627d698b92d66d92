#include "analyzer/rules/analyze.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "analyzer/model/ending.h"
#include "analyzer/rules/gaps.h"
#include "analyzer/rules/learning_verdict.h"
#include "analyzer/rules/root_causes.h"

namespace gradblame {
namespace {

RuleResult apply_rules(const Job& job) {
  RuleResult all;
#define GRADBLAME_APPLY_RULE(name, ...) all.add_all(check<FindingKind::name>(job));
  GRADBLAME_KINDS_WITH_RULES(GRADBLAME_APPLY_RULE)
  return all;
}

RankState state_for(Ending ending) {
  switch (ending) {
    case Ending::Finished:
      return RankState::Finished;
    case Ending::Raised:
    case Ending::ThreadRaised:
    case Ending::BadStatus:
      return RankState::Failed;
    case Ending::Interrupted:
      return RankState::Interrupted;
    case Ending::Killed:
      return RankState::Killed;
    case Ending::Running:
      return RankState::Running;
    case Ending::Unknown:
      break;
  }
  return RankState::Unknown;
}

RankSummary summary_of(const Process& process) {
  RankSummary summary{.rank = process.rank,
                      .backwards = process.backward_count,
                      .steps = process.step_count,
                      .collectives = process.collectives.size(),
                      .host = std::string(process.trace.property("host"))};
  summary.parameters =
      static_cast<size_t>(std::count_if(process.parameters.begin(), process.parameters.end(),
                                        [](const Parameter& each) { return !each.is_buffer && !each.replaced; }));
  summary.state = state_for(process.trace.cut_short().empty() ? ending_of(process) : Ending::Unknown);
  if (!process.exited) summary.last_seen = process.site_of(process.last_event_with_stack());
  return summary;
}

void describe_run(const Process& process, Report& report) {
  report.program = process.code.display_path(process.trace.property("program"));
  report.commit = process.trace.property("commit");
  const std::time_t started = std::atoll(std::string(process.trace.property("started_at")).c_str());
  std::tm time{};
  if (started > 0 && gmtime_r(&started, &time) != nullptr) report.started_at = fmt::format("{:%FT%TZ}", time);
}

// What the rules left undecided matters only if nothing else has been found, as it may follow from that.
void add_gaps(const Job& job, std::vector<NotJudged> undecided, Report& report) {
  report.not_judged = gaps_in_evidence(job);
  report.unfinished = unfinished_work(job);
  if (std::ranges::none_of(report.findings, &Finding::is_failure)) {
    report.not_judged.insert(report.not_judged.end(), report.unfinished.begin(), report.unfinished.end());
    if (std::optional<NotJudged> gap = failing_backwards(job)) report.not_judged.push_back(std::move(*gap));
  }
  for (const Finding& finding : report.findings) {
    if (finding.open_question) report.not_judged.push_back(*finding.open_question);
  }
  report.undecided = std::move(undecided);
  if (report.is_clean()) report.not_judged = report.undecided;
}

}  // namespace

Report analyze(const Job& job) {
  Report report{.job = job.name, .torch_version = std::string(job.processes.at(0)->trace.property("torch"))};
  describe_run(*job.processes[0], report);
  for (const auto& process : job.processes) report.ranks.push_back(summary_of(*process));
  RuleResult rules = apply_rules(job), result = judge_learning(job, rules.good_end);
  if (!rules.undecided.empty()) result.undecided.clear();  // A rule's own question says more.
  result.add_all(std::move(rules));
  report.findings = root_causes(job, std::move(result.faults));
  report.has_trained = std::ranges::any_of(job.processes, [](const auto& each) {
    return each->step_count > 0 || std::ranges::any_of(each->parameters, &Parameter::updated);
  });
  if (const auto light = std::ranges::count(job.processes[0]->backwards, false, &Backward::has_ops); light > 0)
    result.skip("the ops of " + counted(static_cast<uint64_t>(light), "backward pass") + ", which --light left out");
  report.checked = std::move(result.covered);
  report.not_checked = std::move(result.skipped);
  add_gaps(job, std::move(result.undecided), report);
  return report;
}

}  // namespace gradblame
