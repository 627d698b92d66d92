// An optimizer waits for its parameters over the whole run, or over a last stage in which nothing else learns.
#include <algorithm>
#include <set>

#include "analyzer/causes/backwards_to_explain.h"
#include "analyzer/rules/unused/parts.h"

namespace gradblame {
namespace {

constexpr size_t kFewestInSeries = 3;

// A store may make a leaf of each value that it keeps, and hand every leaf to an optimizer. One of a series that is
// made anew in step after step is the program's state, and no weight.
void leave_out_state(const Job& job, const Process& process, std::set<ParameterId>& waiting) {
  std::map<std::pair<trace::StringId, uint32_t>, std::set<uint64_t>> steps_by_line;
  const auto key_of = [&](ParameterId id) {
    const Call call = process.code.own_call(process.parameters[id].declared_at);
    return std::pair(call.file_id, call.line);
  };
  for (const ParameterId id : waiting) {
    if (process.parameters[id].module == 0)
      steps_by_line[key_of(id)].insert(process.parameters[id].declared_after_steps);
  }
  std::erase_if(steps_by_line, [](const auto& entry) { return entry.second.size() < kFewestInSeries; });
  if (steps_by_line.empty() || !job.learning().goes_on_from(1)) return;
  // The first of a series may be made at another line, and is then stepped only once.
  std::erase_if(waiting, [&](ParameterId id) {
    const Parameter& parameter = process.parameters[id];
    return parameter.module == 0 && (steps_by_line.contains(key_of(id)) || parameter.history.arrived.no <= 1);
  });
}

// Trainable at some step of an optimizer that holds them, and never given a gradient here.
ParameterList never_given_gradient(const Job& job, const Process& process) {
  std::set<ListId> trainable_lists, fed_lists;
  for (const Step& step : process.steps) {
    trainable_lists.insert(step.trainable);
    fed_lists.insert(step.with_gradient);
  }
  std::set<ParameterId> waiting;
  for (const ListId list : trainable_lists) waiting.insert(process.list(list).begin(), process.list(list).end());
  // A program may set .grad itself. Under DDP, FSDP or DataParallel a .grad proves nothing, as they fill in zeros.
  for (const ListId list : fed_lists) {
    for (const ParameterId id : process.list(list)) {
      const Parameter& parameter = process.parameters[id];
      if (!parameter.is_sharded && parameter.wrap == kNone && !parameter.is_zero_filled) waiting.erase(id);
    }
  }
  // One that was swapped out of its model is no loss by itself: optimizer-mismatch looks after its successor.
  // One that was updated had gradients, if only in steps that the cap on size dropped.
  std::erase_if(waiting, [&](ParameterId id) {
    const Parameter& parameter = process.parameters[id];
    return parameter.gradients > 0 || parameter.replaced || parameter.updated;
  });
  leave_out_state(job, process, waiting);
  return {waiting.begin(), waiting.end()};
}

// The last backward was on its way to these when an error ended it.
ParameterList awaiting_broken_backward(const Process& process) {
  if (process.backwards.empty() || process.backwards.back().completed()) return {};
  const size_t last = process.backwards.size() - 1;
  const std::vector<StackId> reads = first_reads(ValueGraph::leading_to(process, last), last);
  ParameterList awaiting;
  for (ParameterId id = 0; id < reads.size(); ++id) {
    if (reads[id] != 0) awaiting.push_back(id);
  }
  return awaiting;
}

std::set<std::string> names_with_gradients(const Job& job) {
  std::set<std::string> names;
  for (const auto& process : job.processes) {
    std::set<ListId> lists;
    for (const Backward& backward : process->backwards.representatives()) lists.insert(backward.reached);
    for (const ListId list : lists) {
      for (const ParameterId id : process->list(list)) names.insert(process->parameters[id].name);
    }
  }
  return names;
}

Ordinal before_first_step_with(const Process& process, ParameterId id) {
  Ordinal previous = 0;
  ListId checked = 0;
  for (const Step& step : process.steps) {
    const ParameterList& trainable = process.list(step.trainable);
    if (step.trainable != checked && has_parameter(trainable, id)) break;
    checked = step.trainable;
    previous = step.ordinal;
  }
  return previous;
}

// The loss that comes nearest to the parameters says most about them.
enum class Nearness : uint8_t { Unexplained, NotRead, Read, Cut };

Nearness nearness_of(const LostGradient& lost) {
  const CauseKind kind = lost.cut.cause.kind;
  if (kind == CauseKind::RequiresGradOff || kind == CauseKind::Unknown) return Nearness::Unexplained;
  return kind == CauseKind::NeverCalled     ? Nearness::NotRead
         : kind == CauseKind::OutputDropped ? Nearness::Read
                                            : Nearness::Cut;
}

std::vector<Finding> explain_never_reached(const Job& job, const Process& process, const ParameterList& unfed) {
  const BackwardsToExplain chosen = backwards_to_explain(process, before_first_step_with(process, unfed[0]), unfed);
  std::vector<UnusedParameter> candidates;
  for (const size_t backward : chosen.backwards) {
    for (LostGradient& lost : explain_lost_gradients(job, process, backward, unfed))
      candidates.push_back({.waiter = UnusedParameter::Waiter::Optimizer,
                            .backward = backward,
                            .lost = std::move(lost),
                            .was_searched_in_part = !chosen.saw_all});
  }
  std::ranges::stable_sort(candidates, std::greater(),
                           [](const UnusedParameter& each) { return nearness_of(each.lost); });
  std::vector<Finding> found;
  ParameterList told;
  for (UnusedParameter& fault : candidates) {
    ParameterList& parameters = fault.lost.parameters = without(fault.lost.parameters, told);
    told.insert(told.end(), parameters.begin(), parameters.end());
    if (!parameters.empty()) found.push_back(describe(job, process, fault));
  }
  return found;
}

void find_never_reached(const Job& job, RuleResult& result) {
  const std::set<std::string> fed = names_with_gradients(job);
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    ParameterList unfed = never_given_gradient(job, *process);
    std::erase_if(unfed, [&](ParameterId id) { return fed.contains(process->parameters[id].name); });
    if (!unfed.empty()) unfed = without(unfed, awaiting_broken_backward(*process));
    if (unfed.empty()) continue;
    const auto explain = [&] { return explain_never_reached(job, *process, unfed); };
    for (Finding& finding : explanations.get(*process, join(process->names(unfed), " "), explain)) {
      MayFollow may_follow{.same_parameters = true, .same_line = true};
      // A run that an error cut short may simply not have come to them yet.
      if (finding.cause.kind == CauseKind::NeverCalled || finding.cause.kind == CauseKind::Unknown)
        may_follow.stop_by_step = kAnyStep;
      result.add_about_parameters(*process, std::move(finding), may_follow);
    }
  }
}

// Of stages that end one after the other, only the last leaves nothing to learn.
void find_no_longer_reached(const Job& job, RuleResult& result) {
  std::map<std::pair<size_t, uint32_t>, ParameterList> by_backward;
  uint64_t last_stop = 0;
  for (const TrainedParameter& each : job.learning().parameters()) {
    const std::optional<Streak> late = each.stopped(kArrived);
    const uint64_t step = late ? each.process->backwards[late->first].step : 0;
    if (!late || step < last_stop) continue;
    if (std::exchange(last_stop, step) < step) by_backward.clear();
    by_backward[{job.index_of(*each.process), late->first}].push_back(each.id);
  }
  if (job.learning().goes_on_from(last_stop)) return;
  for (const auto& [where, parameters] : by_backward) {
    const Process& process = *job.processes[where.first];
    const size_t backward = process.with_ops_like(where.second);
    if (!process.backwards[backward].completed()) continue;
    for (const LostGradient& lost : explain_lost_gradients(job, process, backward, parameters)) {
      Finding finding = describe(job, process,
                                 UnusedParameter{.waiter = UnusedParameter::Waiter::Optimizer,
                                                 .backward = backward,
                                                 .lost = lost,
                                                 .from_step = last_stop});
      finding.cause.ranks = finding.ranks = job.learning().find(finding.parameters.at(0))->ranks;
      result.add_about_parameters(process, std::move(finding), {.stop_by_step = last_stop, .same_parameters = true});
    }
  }
}

}  // namespace

RuleResult find_unused_by_optimizer(const Job& job) {
  RuleResult result;
  find_never_reached(job, result);
  find_no_longer_reached(job, result);
  return result;
}

}  // namespace gradblame
