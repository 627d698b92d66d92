#include "analyzer/analyze.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "analyzer/diagnoses/diagnoses.h"
#include "analyzer/native/adapt.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

// Causes come before what they can cause: each diagnosis sees the earlier findings, and leaves their consequences out.
constexpr std::array kDiagnoses = {
    diagnose_nothing_to_train,   diagnose_fsdp_state,         diagnose_inplace_modification,
    diagnose_graph_freed,        diagnose_marked_ready_twice, diagnose_loss_without_grad,
    diagnose_unused_by_reducer,  diagnose_rank_divergence,    diagnose_rank_lost,
    diagnose_unsynced_gradients, diagnose_optimizer_mismatch, diagnose_unused_by_optimizer,
    diagnose_idle_parameters};

// An engine that shards and steps by itself would make every judgement of who trains what a false alarm.
constexpr std::array kDiagnosesUnderAnEngine = {diagnose_graph_freed, diagnose_loss_without_grad,
                                                diagnose_rank_divergence, diagnose_rank_lost};

RankSummary summary_of(const Process& process) {
  RankSummary summary{.rank = process.rank,
                      .backwards = process.backward_count,
                      .steps = process.step_count,
                      .collectives = process.collectives.size(),
                      .host = std::string(process.trace.property("host"))};
  summary.parameters =
      static_cast<size_t>(std::count_if(process.parameters.begin(), process.parameters.end(),
                                        [](const Parameter& each) { return !each.is_buffer && !each.replaced; }));
  summary.state = process.fatal_failure() != nullptr ? "failed"
                  : process.exited                   ? "finished"
                  : process.trace.writer_alive()     ? "running"
                                                     : "killed";
  if (!process.trace.cut_short().empty()) summary.state = "unknown";
  if (!process.exited) summary.last_seen = process.site_of(process.last_event_with_stack());
  return summary;
}

NotJudged describe_unobserved(const Process& process, std::string_view what, StackId stack) {
  if (what == "compiled") {
    return {"compiled",
            fmt::format("the inside of compiled regions, first met at {}; a cut there gives zeros and not None",
                        process.site(stack).brief()),
            "run again with `gradblame run --eager`"};
  }
  if (what == "deepspeed")
    return {"engine", "which parameters are trained and averaged: DeepSpeed shards and steps by itself",
            "run a few steps without DeepSpeed"};
  return {"unobserved", fmt::format("{}: this version of torch could not be observed there", what),
          "upgrade gradblame"};
}

std::vector<NotJudged> gaps_in_evidence(const Job& job) {
  std::vector<NotJudged> gaps = job.problems;
  const auto add_once = [&](NotJudged gap) {
    if (std::none_of(gaps.begin(), gaps.end(), [&](const NotJudged& known) { return known.message == gap.message; }))
      gaps.push_back(std::move(gap));
  };
  if (const std::vector<int> missing = job.missing_ranks(); !missing.empty()) {
    add_once({"missing-rank", fmt::format("{} of {}, which left no trace here", rank_phrase(missing), job.world_size()),
              "run gradblame on every machine, and give `gradblame report` all their folders"});
  }
  if (std::all_of(job.processes.begin(), job.processes.end(),
                  [](const auto& process) { return process->backward_count == 0; })) {
    add_once({"no-backward", "gradients: no backward was recorded"});
  }
  for (const auto& process : job.processes) {
    if (!process->trace.cut_short().empty()) {
      add_once({"cut-short", fmt::format("rank {} after {}, where its evidence ends: {}", process->rank,
                                         counted(process->step_count, "step"), process->trace.cut_short())});
    }
    for (const auto& [what, stack] : process->unobserved) add_once(describe_unobserved(*process, what, stack));
    if (!process->trace.property("unobserved").empty())
      add_once(describe_unobserved(*process, process->trace.property("unobserved"), 0));
  }
  return gaps;
}

}  // namespace

Report analyze(const Job& job) {
  Report report{.job = job.name,
                .torch_version = std::string(job.processes.at(0)->trace.property("torch")),
                .not_judged = gaps_in_evidence(job)};
  for (const auto& process : job.processes) report.ranks.push_back(summary_of(*process));
  Findings findings(job);
  if (job.processes[0]->unobserved.contains("deepspeed")) {
    for (const auto diagnose : kDiagnosesUnderAnEngine) diagnose(job, findings);
  } else {
    for (const auto diagnose : kDiagnoses) diagnose(job, findings);
  }
  report.findings = std::move(findings).finish();
  adapt_to_native(job, report);
  return report;
}

}  // namespace gradblame
