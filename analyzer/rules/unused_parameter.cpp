// A parameter got no gradient although DDP's reducer waited for one, or an optimizer held it for the whole run.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/causes/telling_backwards.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/values/zero_filled.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

ParameterList without(const ParameterList& all, const ParameterList& removed) {
  const std::set<ParameterId> gone(removed.begin(), removed.end());
  ParameterList rest;
  std::copy_if(all.begin(), all.end(), std::back_inserter(rest), [&](ParameterId id) { return !gone.contains(id); });
  return rest;
}

const Failure* failure_after(const Process& process, Ordinal ordinal) {
  const auto found = std::find_if(process.failures.begin(), process.failures.end(),
                                  [&](const Failure& each) { return each.ordinal > ordinal; });
  return found == process.failures.end() ? nullptr : &*found;
}

std::vector<Finding> explain_unfinished(const Job& job, const Process& process, const Reduction& reduction,
                                        const ParameterList& missing) {
  const Backward& backward = process.backwards[reduction.last_backward];
  const Failure* failure = failure_after(process, backward.end);
  std::vector<Finding> found;
  for (const LostGradient& lost : explain_lost_gradients(job, process, reduction.last_backward, missing)) {
    Finding& finding =
        found.emplace_back(finding_from(job, process, reduction.last_backward, FindingKind::UnusedParameter, lost));
    finding.message = fmt::format("got no gradient from the backward at {}", process.site(backward.stack).brief());
    finding.context =
        failure != nullptr && tells_of(failure->message, TorchError::ReductionUnfinished)
            ? say(process,
                  "{Ddp} waits for every parameter in every backward, so it failed when it was next used, at {0}.",
                  {process.site(failure->stack).brief()})
            : say(process,
                  "{Ddp} waits for every parameter in every backward, so their bucket was not averaged, and its next "
                  "{forward} fails.");
    finding.blocks_ranks = std::any_of(job.processes.begin(), job.processes.end(), [](const auto& other) {
      return !other->backwards.empty() && other->backwards.back().end == 0;
    });
    advise_reducer(job, process, reduction, lost, finding);
  }
  return found;
}

// Two backwards may share one arming, so a reduction is only known to be incomplete once the program has moved on.
bool moved_on(const Process& process, const Reduction& reduction) {
  const Backward& backward = process.backwards[reduction.last_backward];
  if (!backward.completed()) return false;
  const auto& backwards = process.backwards;
  if (reduction.last_backward + 1 < backwards.size() && !backwards[reduction.last_backward + 1].completed() &&
      &reduction == &process.reductions.back())
    return false;
  return &reduction != &process.reductions.back() || process.exited ||
         failure_after(process, backward.end) != nullptr ||
         (!process.steps.empty() && process.steps.back().ordinal > backward.end);
}

// With static_graph=True the reducer expects in every step what it saw in the first.
void check_static_graph(const Job& job, const Process& process, RuleResult& result) {
  const Reduction* first = nullptr;
  for (const Reduction& reduction : process.reductions) {
    if ((reduction.flags & flag::kStaticGraph) == 0 || reduction.last_backward == kNone) continue;
    if (first == nullptr || first->reducer != reduction.reducer) first = &reduction;
    if (reduction.finished && !process.backwards[reduction.last_backward].failed()) continue;
    const Backward& now = process.backwards[reduction.last_backward];
    const ParameterList& usual = process.list(process.backwards[first->last_backward].reached);
    const ParameterList added = without(process.list(now.reached), usual);
    if (added.empty() || !tells_of(now.error, TorchError::GraphChanged)) continue;
    // Backward stopped at the first newcomer; the others are those that it had yet to reach.
    ParameterList absent;
    const auto reads = first_reads(ValueGraph::leading_to(process, reduction.last_backward), reduction.last_backward);
    for (const ParameterId id : without(process.reducers.at(reduction.reducer).parameters, usual)) {
      if (reads[id] != 0) absent.push_back(id);
    }
    for (const LostGradient& lost : explain_lost_gradients(job, process, first->last_backward, absent)) {
      Finding finding = finding_from(job, process, first->last_backward, FindingKind::UnusedParameter, lost);
      finding.message =
          say(process, "got no gradient in the first step, but did later, and {ddp} was promised a static graph");
      finding.context = say(process, "{Ddp} failed in step {0}, in the backward at {1}.",
                            {std::to_string(now.step), process.site(now.stack).brief()});
      advise_reducer(job, process, *first, lost, finding);
      result.add_about_parameters(process, std::move(finding));
    }
    return;
  }
}

// FSDP1 fails at the end of a backward that entered a unit and left it None for a gradient.
void check_flat_parameters(const Job& job, const Process& process, RuleResult& result) {
  if (process.units.empty() || process.backwards.empty()) return;
  const size_t index = process.backwards.size() - 1;
  const Backward& backward = process.backwards[index];
  if (!backward.failed() || backward.failed_op != 0 || is_about_a_peer(backward.error)) return;
  ParameterList starved = without(process.list(backward.undefined), process.list(backward.reached));
  std::sort(starved.begin(), starved.end());
  starved.erase(std::unique(starved.begin(), starved.end()), starved.end());
  if (starved.empty()) return;
  for (const LostGradient& lost : explain_lost_gradients(job, process, index, starved)) {
    if (lost.cut.cause.kind != CauseKind::CustomFunction) continue;
    Finding finding = finding_from(job, process, index, FindingKind::UnusedParameter, lost);
    finding.message = fmt::format("got None from the backward at {}", process.site(backward.stack).brief());
    finding.context = fmt::format("FSDP then failed with \"{}\".", first_sentence(backward.error));
    finding.fixes = mends(process, lost);
    result.add_about_parameters(process, std::move(finding), {.stop_by_step = 0});
  }
}

// Trainable at some step of an optimizer that holds them, and never given a gradient here.
ParameterList starved(const Process& process) {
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
    for (const Backward& backward : process->backwards) lists.insert(backward.reached);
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

Nearness telling(const LostGradient& lost) {
  const CauseKind kind = lost.cut.cause.kind;
  if (kind == CauseKind::RequiresGradOff || kind == CauseKind::Unknown) return Nearness::Unexplained;
  return kind == CauseKind::NeverCalled     ? Nearness::NotRead
         : kind == CauseKind::OutputDropped ? Nearness::Read
                                            : Nearness::Cut;
}

std::vector<Finding> explain_starved(const Job& job, const Process& process, const ParameterList& unfed) {
  const TellingBackwards chosen = telling_backwards(process, before_first_step_with(process, unfed[0]), unfed);
  std::vector<std::pair<size_t, LostGradient>> candidates;
  for (const size_t backward : chosen.backwards) {
    for (LostGradient& lost : explain_lost_gradients(job, process, backward, unfed))
      candidates.emplace_back(backward, std::move(lost));
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const auto& left, const auto& right) { return telling(left.second) > telling(right.second); });
  std::vector<Finding> found;
  ParameterList told;
  for (auto& [backward, lost] : candidates) {
    lost.parameters = without(lost.parameters, told);
    if (lost.parameters.empty()) continue;
    if (!chosen.saw_all && lost.cut.cause.kind == CauseKind::NeverCalled)
      lost.cut.cause.label += ", as far as the run was searched";
    told.insert(told.end(), lost.parameters.begin(), lost.parameters.end());
    Finding& finding = found.emplace_back(finding_from(job, process, backward, FindingKind::UnusedParameter, lost));
    finding.severity = Severity::Warning;
    finding.step = 0;
    finding.message = fmt::format("got no gradient in {}", counted(process.step_count, "step"));
    finding.context = process.has_engine
                          ? "The engine steps on zeros in its place, and nothing is raised."
                          : "The optimizer skips a parameter that has no gradient, and nothing is raised.";
    advise_optimizer(job, process, lost, finding);
  }
  return found;
}

RuleResult find_unused_by_reducer(const Job& job) {
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    check_static_graph(job, *process, result);
    check_flat_parameters(job, *process, result);
    for (const Reduction& reduction : process->reductions) {
      if (reduction.finished || reduction.marked == 0 || reduction.last_backward == kNone ||
          !moved_on(*process, reduction))
        continue;
      const ParameterList missing =
          without(process->reducers.at(reduction.reducer).parameters, process->list(reduction.marked));
      if (missing.empty()) continue;
      const std::string likeness = likeness_of(*process, process->backwards[reduction.last_backward], missing);
      for (Finding& finding :
           explanations.get(likeness, [&] { return explain_unfinished(job, *process, reduction, missing); })) {
        result.add_about_parameters(*process, std::move(finding));
      }
      break;
    }
  }
  return result;
}

RuleResult find_unused_by_optimizer(const Job& job) {
  RuleResult result;
  const std::set<std::string> fed = names_with_gradients(job);
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    ParameterList unfed = starved(*process);
    std::erase_if(unfed, [&](ParameterId id) { return fed.contains(process->parameters[id].name); });
    if (!unfed.empty()) unfed = without(unfed, awaiting_broken_backward(*process));
    if (unfed.empty()) continue;
    for (Finding& finding :
         explanations.get(join(process->names(unfed), " "), [&] { return explain_starved(job, *process, unfed); })) {
      // A run that an error cut short may simply not have come to them yet.
      MayFollow may_follow{.same_parameters = true, .same_line = true};
      if (finding.cause.kind == CauseKind::NeverCalled || finding.cause.kind == CauseKind::Unknown)
        may_follow.stop_by_step = kAnyStep;
      result.add_about_parameters(*process, std::move(finding), may_follow);
    }
  }
  return result;
}

}  // namespace

template <>
RuleResult check<FindingKind::UnusedParameter>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result = find_unused_by_reducer(job);
  result.add_all(find_unused_by_optimizer(job));
  result.add_all(find_zero_filled(job));
  const Process& first = *job.processes[0];
  if (first.step_count == 0) {
    if (!first.reducers.empty()) result.cover(say(first, "the gradients that {ddp} waits for"));
    result.skip("which parameters learn, as no optimizer stepped");
  }
  return result;
}

}  // namespace gradblame
