#include "analyzer/rules/gaps.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/model/ending.h"
#include "analyzer/rules/values/onset.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr size_t kMostEndingsTold = 3;
constexpr const char* kLetItFinish = "let the program finish, or end it with `gradblame run --steps N`";

// Branches are not among them, as they can be inferred.
constexpr std::array kNeededObservations = {
    std::pair{trace::Observation::SavedReads, "reads of saved tensors"},
    std::pair{trace::Observation::Switches, "grad-mode switches, freezes and .data"},
    std::pair{trace::Observation::Reducer, "DDP's reducer"}};

NotJudged describe_unobserved(const Process& process, std::string_view what, StackId stack) {
  if (what == "compiled") {
    return {GapKind::Compiled,
            fmt::format("the inside of compiled regions, first met at {}; a cut there gives zeros and not None",
                        process.site(stack).brief()),
            "run again with `gradblame run --eager`"};
  }
  if (what == "deepspeed")
    return {GapKind::Engine, "which parameters are trained and averaged: DeepSpeed shards and steps by itself",
            "run a few steps without DeepSpeed"};
  if (what.starts_with(trace::kEarlier)) {
    return {GapKind::Engine,
            fmt::format("which parameters are trained and averaged: {} took the model before recording began",
                        what.substr(trace::kEarlier.size())),
            "begin to record before the model is wrapped"};
  }
  return {GapKind::Unobserved, fmt::format("{}: this version of torch could not be observed there", what),
          "upgrade gradblame"};
}

std::vector<NotJudged> bad_endings(const Job& job) {
  std::map<std::pair<Ending, std::string>, std::vector<int>> ranks_by_ending;
  for (const auto& process : job.processes) {
    const Ending ending = ending_of(*process);
    // A trace that was cut short has no ending, and is listed for that.
    if (ending != Ending::Finished && process->trace.cut_short().empty())
      ranks_by_ending[{ending, ending_phrase(*process)}].push_back(process->rank);
  }
  const std::string command = job.command_end && job.command_end->failed() ? job.command_end->phrase() : "";
  std::vector<NotJudged> gaps;
  for (const auto& [how, ranks] : ranks_by_ending) {
    const auto& [ending, phrase] = how;
    const bool failed = ending == Ending::Raised || ending == Ending::ThreadRaised || ending == Ending::BadStatus;
    gaps.push_back(
        {GapKind::Unfinished,
         fmt::format("the rest of the run: {} {}{}",
                     job.world_size() > 1 ? (ranks.size() > 1 ? "each of " : "") + rank_phrase(ranks) : "the program",
                     phrase, ending == Ending::Killed && !command.empty() ? ". The command " + command : ""),
         failed ? "mend that failure" : kLetItFinish});
    if (gaps.size() == kMostEndingsTold) break;
  }
  if (gaps.empty() && !job.early_failure.empty())
    gaps.push_back(
        {GapKind::Unfinished, "another process of the run: before its first backward, it " + job.early_failure});
  if (gaps.empty() && !command.empty())
    gaps.push_back({GapKind::Unfinished, "the rest of the run: the command " + command});
  return gaps;
}

// The program caught the error. If a later backward of that line went through, it was handled.
std::optional<NotJudged> failing_backward(const Process& process) {
  if (process.fatal_failure() != nullptr ||
      std::ranges::none_of(process.backwards.representatives(), &Backward::failed))
    return std::nullopt;
  std::map<StackId, std::vector<uint32_t>> failures_since_success;
  for (const Backward& backward : process.backwards) {
    auto& failures = failures_since_success[process.code.location(backward.stack)];
    backward.failed() ? failures.push_back(backward.index) : failures.clear();
  }
  for (const auto& [line, failures] : failures_since_success) {
    if (failures.empty()) continue;
    const Site forward = process.site_of(process.backwards[failures[0]].failed_op);
    return NotJudged{GapKind::Unfinished,
                     fmt::format("{} at {}, which failed with \"{}\"{} while the program went on",
                                 counted(failures.size(), "backward pass"), process.site(line).brief(),
                                 first_sentence(process.backwards[failures[0]].error),
                                 forward.location() != nullptr ? " in the derivative of " + forward.brief() + "," : ""),
                     "mend that failure"};
  }
  return std::nullopt;
}

std::optional<NotJudged> awaited_optimizer(const Process& process) {
  // Where nothing steps at all, and gradients are thrown away, that is a finding.
  const auto is_cleared = [](const Parameter& each) { return each.clearings > 1 && !each.updated; };
  const bool is_told =
      process.step_count == 0 && process.unobserved.empty() && std::ranges::any_of(process.parameters, is_cleared);
  if (process.ended_by != EndedBy::Waiting || is_told) return std::nullopt;
  for (auto each = process.optimizers.rbegin(); each != process.optimizers.rend(); ++each) {
    if (each->second.steps > 0) continue;
    return NotJudged{GapKind::Unfinished,
                     fmt::format("the {} built at {}, which had not stepped when --steps gave up waiting for it",
                                 each->second.type, process.site(each->second.built_at).brief()),
                     "shorten what comes before its first step, or let the program finish"};
  }
  return std::nullopt;
}

// Its turn may come after the block.
std::optional<NotJudged> earlier_optimizer(const Process& process) {
  if (process.step_count == 0 || process.hides_training) return std::nullopt;
  std::set<ParameterId> stepped;
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.steps > 0) stepped.insert(process.list(optimizer.held).begin(), process.list(optimizer.held).end());
  }
  const auto waits = [&](ParameterId id) { return process.parameters[id].gradients > 0 && !stepped.contains(id); };
  for (const auto& [number, optimizer] : process.optimizers) {
    if (optimizer.built_at != 0 || std::ranges::none_of(process.list(optimizer.held), waits)) continue;
    return NotJudged{GapKind::Unfinished,
                     fmt::format("whether a {} from before recording began applies the gradients that it holds: it "
                                 "did not step meanwhile",
                                 optimizer.type),
                     "record more steps"};
  }
  return std::nullopt;
}

// The end of a process that is still running or was killed is listed as unfinished anyway.
std::optional<NotJudged> missing_values(const Process& process) {
  if (process.values_lag > 0 && process.exited) {
    return NotJudged{GapKind::Unobserved,
                     "the values of the last steps, which had not come from the device when the program ended",
                     "let the device finish first, as with torch.cuda.synchronize()"};
  }
  const Step* step = process.exited ? unread_step_on_bad_gradients(process) : nullptr;
  if (step == nullptr || onset_of(process)) return std::nullopt;
  return NotJudged{GapKind::Unobserved,
                   fmt::format("whether the NaN or Inf in the gradients of step {} reached the weights: they were "
                               "freed before the device told of it",
                               step->step),
                   "record a few more steps"};
}

std::optional<NotJudged> on_any_rank(const Job& job, std::optional<NotJudged> (*find)(const Process&)) {
  for (const auto& process : job.processes) {
    if (std::optional<NotJudged> gap = find(*process)) return gap;
  }
  return std::nullopt;
}

}  // namespace

std::vector<NotJudged> gaps_in_evidence(const Job& job) {
  std::vector<NotJudged> gaps = job.problems;
  const auto add_once = [&](NotJudged gap) {
    if (std::none_of(gaps.begin(), gaps.end(), [&](const NotJudged& known) { return known.message == gap.message; }))
      gaps.push_back(std::move(gap));
  };
  if (const std::vector<int> missing = job.missing_ranks(); !missing.empty()) {
    add_once({GapKind::MissingRank,
              fmt::format("{} of {}, which left no trace here", rank_phrase(missing), job.world_size()),
              "run gradblame on every machine, and give `gradblame report` all their folders"});
    if (job.lookalike) add_once(*job.lookalike);
  }
  if (std::all_of(job.processes.begin(), job.processes.end(),
                  [](const auto& process) { return process->backward_count == 0; })) {
    add_once({GapKind::NoBackward, "gradients: no backward was recorded"});
  }
  if (std::ranges::any_of(job.processes, [](const auto& process) { return process->has_gaps; })) {
    add_once({GapKind::Dropped,
              fmt::format("the steps that were dropped to stay under --max-size{}",
                          job.world_size() > 1 ? ", and with them the order of sends and receives, and whether the "
                                                 "ranks averaged gradients of the same step"
                                               : ""),
              "raise --max-size"});
  }
  for (const auto& process : job.processes) {
    if (!process->trace.cut_short().empty()) {
      add_once({GapKind::CutShort, fmt::format("rank {} after {}, where its evidence ends: {}", process->rank,
                                               counted(process->step_count, "step"), process->trace.cut_short())});
    }
    for (const auto& [what, stack] : process->unobserved) add_once(describe_unobserved(*process, what, stack));
    if (!process->unread_device.empty()) {
      add_once({GapKind::Unobserved,
                fmt::format("NaN, Inf and zero: values are read on a CPU and on CUDA, and this ran on {}",
                            process->unread_device),
                "run a few steps on one of those; or leave these checks out with `--values off`"});
    }
    for (const auto& [observation, what] : kNeededObservations) {
      if (!process->trace.observed(observation)) add_once(describe_unobserved(*process, what, 0));
    }
  }
  return gaps;
}

std::vector<NotJudged> unfinished_work(const Job& job) {
  std::vector<NotJudged> gaps = bad_endings(job);
  for (const auto find : {awaited_optimizer, earlier_optimizer, missing_values}) {
    if (std::optional<NotJudged> gap = on_any_rank(job, find)) gaps.push_back(std::move(*gap));
  }
  return gaps;
}

std::optional<NotJudged> failing_backwards(const Job& job) { return on_any_rank(job, failing_backward); }

}  // namespace gradblame
