#include "analyzer/analyze.h"

#include <algorithm>
#include <array>

#include "analyzer/diagnoses/diagnoses.h"
#include "analyzer/gaps.h"
#include "analyzer/model/ending.h"
#include "analyzer/native/adapt.h"

namespace gradblame {
namespace {

// Causes come before what they can cause: each diagnosis sees the earlier findings, and leaves their consequences out.
constexpr std::array kDiagnoses = {
    diagnose_nothing_to_train,    diagnose_fsdp_state,         diagnose_inplace_modification,
    diagnose_graph_freed,         diagnose_marked_ready_twice, diagnose_loss_without_grad,
    diagnose_unused_by_reducer,   diagnose_rank_divergence,    diagnose_rank_lost,
    diagnose_unsynced_gradients,  diagnose_never_stepped,      diagnose_optimizer_mismatch,
    diagnose_unused_by_optimizer, diagnose_idle_parameters};

// An engine that shards and steps by itself would make every judgement of who trains what a false alarm.
constexpr std::array kDiagnosesUnderAnEngine = {diagnose_graph_freed, diagnose_loss_without_grad,
                                                diagnose_rank_divergence, diagnose_rank_lost};

const char* state_for(Ending ending) {
  switch (ending) {
    case Ending::Finished:
      return "finished";
    case Ending::Raised:
    case Ending::ThreadRaised:
    case Ending::BadStatus:
      return "failed";
    case Ending::Interrupted:
      return "interrupted";
    case Ending::Killed:
      return "killed";
    case Ending::Running:
      return "running";
    case Ending::Unknown:
      break;
  }
  return "unknown";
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

void state_scope(const Job& job, Report& report) {
  const auto any = [&](const auto& test) {
    return std::ranges::any_of(job.processes, [&](const auto& process) { return test(*process); });
  };
  const bool has_steps = any([](const Process& process) { return process.step_count > 0; });
  report.has_trained = has_steps || any([](const Process& process) {
                         return std::ranges::any_of(process.parameters, &Parameter::updated);
                       });
  report.not_checked = {"values (NaN, Inf, zero)"};
  if (job.processes[0]->unobserved.contains("deepspeed")) {
    report.checked = {"failed backwards"};
  } else if (has_steps) {
    report.checked = {"missing or unapplied gradients", "in-place writes"};
  } else {
    report.checked = {"in-place writes"};
    if (any([](const Process& process) { return !process.reducers.empty(); }))
      report.checked.emplace_back("the gradients that DDP waits for");
    report.not_checked.emplace_back("which parameters learn, as no optimizer stepped");
  }
  if (job.processes.size() > 1) report.checked.emplace_back("collectives");
}

void add_gaps(const Job& job, Report& report) {
  report.not_judged = gaps_in_evidence(job);
  report.unfinished = unfinished_work(job);
  if (std::ranges::none_of(report.findings, [](const Finding& each) { return each.severity == Severity::Error; })) {
    report.not_judged.insert(report.not_judged.end(), report.unfinished.begin(), report.unfinished.end());
    if (std::optional<NotJudged> gap = failing_backwards(job)) report.not_judged.push_back(std::move(*gap));
  }
  for (const Finding& finding : report.findings) {
    if (finding.open_question) report.not_judged.push_back(*finding.open_question);
  }
}

}  // namespace

Report analyze(const Job& job) {
  Report report{.job = job.name, .torch_version = std::string(job.processes.at(0)->trace.property("torch"))};
  for (const auto& process : job.processes) report.ranks.push_back(summary_of(*process));
  Findings findings(job);
  if (job.processes[0]->unobserved.contains("deepspeed")) {
    for (const auto diagnose : kDiagnosesUnderAnEngine) diagnose(job, findings);
  } else {
    for (const auto diagnose : kDiagnoses) diagnose(job, findings);
  }
  report.findings = std::move(findings).finish();
  adapt_to_native(job, report);
  add_gaps(job, report);
  state_scope(job, report);
  return report;
}

}  // namespace gradblame
