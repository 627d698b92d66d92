#include "analyzer/rules/analyze.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "analyzer/model/ending.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/gaps.h"
#include "analyzer/rules/rules.h"
#include "analyzer/rules/values/over_ranks.h"

namespace gradblame {
namespace {

struct Rule {
  void (*find)(const Job&, Findings&);
  std::vector<FindingKind> possible_causes;  // Errors of these kinds can bring about what it looks for.
  bool sees_through_engine = false;          // An engine that shards and steps by itself hides who trains what.
  std::optional<trace::Observation> needs{};
};

// A rule stands after those that find its possible causes.
std::vector<Rule> all_rules() {
  using enum FindingKind;
  const std::vector stop_a_rank = {NothingToTrain,   FsdpState,       InplaceModification, GraphFreed,
                                   MarkedReadyTwice, LossWithoutGrad, UnusedParameter,     InferenceTensor,
                                   RefusedWrite,     InputNotReached, CheckpointMismatch,  GraphKept,
                                   NonFinite,        NoUpdate};
  std::vector stop_the_job = stop_a_rank;
  stop_the_job.insert(stop_the_job.end(), {RankDivergence, RankLost, UnsyncedGradients});
  return {
      {find_nothing_to_train, {}},
      {find_fsdp_state, {}},
      {find_inplace_modification, {}},
      {find_graph_freed, {}, true},
      {find_inference_tensor, {}, true},
      {find_refused_write, {FsdpState}, true},
      {find_input_not_reached, {}, true},
      {find_checkpoint_mismatch, {}, true},
      {find_graph_kept, {}, true},
      {find_marked_ready_twice, {}},
      {find_loss_without_grad, {}, true},
      {find_unused_by_reducer, {NothingToTrain, FsdpState}},
      {find_non_finite, {FsdpState, InplaceModification}, true, trace::Observation::Values},
      {find_refused_unscaling, {}, false, trace::Observation::Values},
      {find_rank_divergence, stop_a_rank, true},
      {find_rank_lost, stop_the_job, true},
      {find_unsynced_gradients, stop_the_job},
      {find_outside_wrapper, stop_the_job},
      {find_never_stepped, stop_the_job},
      {find_optimizer_mismatch, stop_the_job},
      {find_unused_by_optimizer, stop_the_job},
      {find_loose_leaves, stop_the_job},
      {find_stale_copies, stop_the_job},
      {find_gradient_handling, {}, false, trace::Observation::GradientHistory},
      {find_replicas_apart, {RankDivergence}, false, trace::Observation::Values},
      {find_no_update, {}, false, trace::Observation::Values},
      {find_zero_filled, {}, false, trace::Observation::Values},
      {find_zero_gradients, stop_the_job, false, trace::Observation::Values},
      {find_dead_loss_terms, stop_the_job},
      {find_idle_parameters, stop_the_job},
  };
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

void state_scope_of_loop(const Process& process, Report& report) {
  const Ordinal last = process.backwards.empty() ? 0 : process.backwards.back().begin;
  const Ordinal before = process.backwards.size() > 1 ? std::min(process.backwards.end()[-2].end, last) : 0;
  if (last - before <= kLongestForwardSearched) {
    report.checked.emplace_back("loss terms");
  } else {
    report.not_checked.emplace_back("loss terms, in so long a forward");
  }
  if (process.trace.observed(trace::Observation::GradientHistory)) {
    report.checked.emplace_back("clearing and clipping");
  } else {
    report.not_checked.emplace_back("clearing, clipping and kept graphs, which an older version did not record");
  }
}

void state_scope_of_values(const Process& process, Report& report) {
  if (!process.trace.observed(trace::Observation::Values) || !process.unread_device.empty()) {
    report.not_checked.emplace_back("values (NaN, Inf, zero)");
    return;
  }
  report.checked.emplace_back("NaN and Inf");
  if (process.step_count == 0 || process.hides_training) return;
  const bool has_only_zeros = std::ranges::any_of(process.parameters, [](const Parameter& each) {
    return each.values.last_zero != kNone && each.values.first_non_zero == kNone;
  });
  if (process.has_gaps) {
    report.not_checked.emplace_back("gradients and updates that stay zero, as steps were dropped");
  } else if (has_only_zeros && !has_settled(process)) {
    report.not_checked.emplace_back("gradients that are still zero after so few steps");
  } else {
    report.checked.emplace_back("zero gradients");
  }
}

void state_scope(const Job& job, Report& report) {
  const auto any = [&](const auto& test) {
    return std::ranges::any_of(job.processes, [&](const auto& process) { return test(*process); });
  };
  const bool has_steps = any([](const Process& process) { return process.step_count > 0; });
  report.has_trained = has_steps || any([](const Process& process) {
                         return std::ranges::any_of(process.parameters, &Parameter::updated);
                       });
  if (job.processes[0]->hides_training) {
    report.checked = {"failed backwards"};
  } else if (has_steps) {
    report.checked = {"missing or unapplied gradients", "in-place writes"};
    state_scope_of_loop(*job.processes[0], report);
  } else {
    report.checked = {"in-place writes"};
    if (any([](const Process& process) { return !process.reducers.empty(); }))
      report.checked.emplace_back(say(*job.processes[0], "the gradients that {ddp} waits for"));
    report.not_checked.emplace_back("which parameters learn, as no optimizer stepped");
  }
  state_scope_of_values(*job.processes[0], report);
  const std::vector<Backward>& backwards = job.processes[0]->backwards;
  if (const auto light = std::ranges::count(backwards, false, &Backward::has_ops); light > 0)
    report.not_checked.push_back("the ops of " + counted(static_cast<uint64_t>(light), "backward") +
                                 ", which --light left out");
  if (job.processes.size() > 1) report.checked.emplace_back("collectives");
}

void describe_run(const Process& process, Report& report) {
  report.program = process.code.display_path(process.trace.property("program"));
  report.commit = process.trace.property("commit");
  const std::time_t started = std::atoll(std::string(process.trace.property("started_at")).c_str());
  std::tm time{};
  if (started > 0 && gmtime_r(&started, &time) != nullptr) report.started_at = fmt::format("{:%FT%TZ}", time);
}

void add_gaps(const Job& job, Report& report) {
  report.not_judged = gaps_in_evidence(job);
  report.unfinished = unfinished_work(job);
  if (std::ranges::none_of(report.findings, [](const Finding& each) {
        return each.severity == Severity::Error && !each.only_changes_values;
      })) {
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
  describe_run(*job.processes[0], report);
  for (const auto& process : job.processes) report.ranks.push_back(summary_of(*process));
  Findings findings(job);
  for (Rule& rule : all_rules()) {
    if (rule.needs && !job.processes[0]->trace.observed(*rule.needs)) continue;
    if (rule.sees_through_engine || !job.processes[0]->hides_training)
      findings.apply(rule.find, std::move(rule.possible_causes));
  }
  report.findings = std::move(findings).finish();
  add_gaps(job, report);
  state_scope(job, report);
  return report;
}

}  // namespace gradblame
