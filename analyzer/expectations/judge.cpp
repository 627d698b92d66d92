#include "analyzer/expectations/judge.h"

#include <algorithm>

#include "analyzer/expectations/allowances.h"
#include "analyzer/expectations/parameter_rules.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

bool reaches_level(const Finding& finding, const Expectations& expectations) {
  return finding.severity <= expectations.fail_on ||
         (expectations.strict && finding.kind == FindingKind::IdleParameter);
}

std::vector<JudgedFinding> weigh(const Job& job, const std::vector<Finding>& findings,
                                 const Expectations& expectations) {
  std::vector<JudgedFinding> weighed;
  weighed.reserve(findings.size());
  const Process& process = *job.processes.at(0);
  for (const Finding& finding : findings) {
    weighed.push_back({finding, job.name, std::string(process.trace.property("working_folder")),
                       reaches_level(finding, expectations) ? Standing::Fails : Standing::BelowLevel,
                       finding.parameters, process.code.display_path(process.trace.property("program"))});
  }
  return weighed;
}

uint64_t backwards_in(const Report& report) {
  uint64_t most = 0;
  for (const RankSummary& rank : report.ranks) most = std::max(most, rank.backwards);
  return most;
}

void add_scope(Verdict& verdict, const Job& job, const Report& report) {
  verdict.jobs.push_back(job.name);
  verdict.ranks = std::max(verdict.ranks, report.ranks.size());
  if (backwards_in(report) >= verdict.backwards) {
    verdict.checked = report.checked;
    verdict.not_checked = report.not_checked;
  }
  verdict.backwards += backwards_in(report);
}

// An allowance for a write that could not be decided says that it is harmless.
std::vector<NotJudged> without_answered(std::vector<NotJudged> gaps, const std::vector<JudgedFinding>& findings) {
  for (const JudgedFinding& judged : findings) {
    if (judged.standing != Standing::Allowed || !judged.finding.open_question) continue;
    std::erase_if(gaps, [&](const NotJudged& gap) { return gap.message == judged.finding.open_question->message; });
  }
  return gaps;
}

bool may_explain_stall(const JudgedFinding& judged) {
  const bool is_silent_fault = judged.finding.severity == Severity::Warning && !judged.finding.parameters.empty();
  return judged.standing == Standing::Fails || is_silent_fault;
}

class Judge {
 public:
  explicit Judge(const Expectations& expectations)
      : expectations_(expectations), allowances_(expectations), rules_(expectations) {}

  void add(const Job& job, const Report& report) {
    add_scope(verdict_, job, report);
    std::vector<JudgedFinding> findings = weigh(job, report.findings, expectations_);
    allowances_.apply(findings);
    const bool has_error = std::any_of(findings.begin(), findings.end(), [](const JudgedFinding& each) {
      return each.standing == Standing::Fails && each.finding.severity == Severity::Error;
    });
    const std::vector<NotJudged>& unfinished = report.unfinished;
    const bool broke_off = has_error && !unfinished.empty();
    if (backwards_in(report) > 0 && !broke_off && !hides_training(unfinished) && !hides_training(report.not_judged)) {
      add_violations(job, findings);
    } else {
      rules_were_skipped_ = rules_were_skipped_ || backwards_in(report) > 0;
    }
    add_gaps(without_answered(report.not_judged, findings));
    // An allowed error does not stand in for learning that the run did not show.
    if (std::ranges::none_of(findings, may_explain_stall)) add_gaps(report.undecided);
    std::move(findings.begin(), findings.end(), std::back_inserter(verdict_.findings));
    if (!has_error) add_gaps(unfinished);
    for (std::string& name : job.parameter_names()) names_.push_back(std::move(name));
  }

  Verdict finish() && {
    verdict_.config = expectations_.file;
    if (verdict_.backwards > 0) {
      // A job that only evaluates does not spoil the one that trains.
      std::erase_if(verdict_.gaps, [](const JudgedGap& each) { return each.gap.kind == GapKind::NoBackward; });
      if (!rules_were_skipped_) {
        add_gaps(rules_.unmatched(names_));
        verdict_.unused = allowances_.unused(names_);
      }
    }
    verdict_.outcome = verdict_.conclusion();
    return std::move(verdict_);
  }

 private:
  // What seems not to train may do so on a missing rank, in a step that never came, or unseen inside an engine.
  bool hides_training(const std::vector<NotJudged>& gaps) const {
    return std::any_of(gaps.begin(), gaps.end(), [&](const NotJudged& gap) {
      return gap.kind == GapKind::Engine || (gap.kind != GapKind::Compiled && gap.kind != GapKind::Undecided &&
                                             !expectations_.accepted_gaps.contains(gap.kind));
    });
  }

  void add_violations(const Job& job, std::vector<JudgedFinding>& findings) {
    std::set<std::string> reported;
    for (const JudgedFinding& judged : findings) {
      if (judged.finding.severity == Severity::Note) continue;
      reported.insert(judged.finding.parameters.begin(), judged.finding.parameters.end());
      if (judged.standing != Standing::BelowLevel) continue;
      for (const std::string& name : judged.unexpected) reported.erase(name);
    }
    const Violations found = rules_.violations(job, reported);
    add_gaps(found.undecided);
    std::vector<JudgedFinding> violations = weigh(job, found.findings, expectations_);
    allowances_.apply(violations);
    std::move(violations.begin(), violations.end(), std::back_inserter(findings));
  }

  void add_gaps(const std::vector<NotJudged>& gaps) {
    for (const NotJudged& gap : gaps) {
      const auto is_same = [&](const JudgedGap& known) { return known.gap.message == gap.message; };
      if (std::none_of(verdict_.gaps.begin(), verdict_.gaps.end(), is_same))
        verdict_.gaps.push_back({gap, expectations_.accepted_gaps.contains(gap.kind)});
    }
  }

  const Expectations& expectations_;
  Allowances allowances_;
  ParameterRules rules_;
  Verdict verdict_;
  std::vector<std::string> names_;
  bool rules_were_skipped_ = false;
};

}  // namespace

Verdict judge(const std::vector<Job>& jobs, const std::vector<Report>& reports, const Expectations& expectations) {
  Judge judging(expectations);
  for (size_t index = 0; index < jobs.size(); ++index) judging.add(jobs[index], reports.at(index));
  return std::move(judging).finish();
}

Verdict listing_of(const Job& job, const Report& report) {
  Verdict listing{.findings = weigh(job, report.findings, {})};
  add_scope(listing, job, report);
  for (const NotJudged& gap : report.not_judged) listing.gaps.push_back({gap});
  return listing;
}

}  // namespace gradblame
