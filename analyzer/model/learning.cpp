#include "analyzer/model/learning.h"

#include <set>

#include "analyzer/model/job.h"

namespace gradblame {

Seen TrainedParameter::ever(Question question) const {
  Seen seen = Seen::NotObserved;
  for (const Parameter* each : on_ranks) seen = std::max(seen, (each->history.*question.answers).ever());
  return seen;
}

bool TrainedParameter::had_usable_gradient() const {
  return std::ranges::any_of(on_ranks, [](const Parameter* each) { return each->history.gradient.first != 0; });
}

std::optional<Streak> TrainedParameter::stopped(Question question) const {
  const Answers& own = history().*question.answers;
  const auto goes_on = [&](const Parameter* each) {
    const Answers& answers = each->history.*question.answers;
    return answers.yes > 0 && !answers.has_stopped(question.fewest);
  };
  if (!own.has_stopped(question.fewest) || std::ranges::any_of(on_ranks, goes_on)) return std::nullopt;
  return own.final_no;
}

std::optional<uint64_t> TrainedParameter::learns_nothing_from() const {
  uint32_t from = kNone;
  for (const Question& question : {kArrived, kNonZero, kApplied, kHasRate, kMoved}) {
    // A program may assign .grad itself, and then none arrives.
    if (ever(question) == Seen::No && question.answers != kArrived.answers)
      from = std::min(from, (history().*question.answers).first_no);
    if (const std::optional<Streak> stretch = stopped(question)) from = std::min(from, stretch->first);
  }
  return from != kNone ? std::optional(process->backwards[from].step) : std::nullopt;
}

Learning::Learning(const Job& job) {
  const auto lacks_steps = [](const auto& each) { return each->has_gaps || !each->trace.cut_short().empty(); };
  if (std::ranges::any_of(job.processes, lacks_steps)) return;
  for (const auto& process : job.processes) {
    for (ParameterId id = 0; id < process->parameters.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (parameter.replaced || parameter.is_buffer) continue;
      const auto [entry, is_new] = by_name_.try_emplace(parameter.name, parameters_.size());
      TrainedParameter& joined = is_new ? parameters_.emplace_back() : parameters_[entry->second];
      if (joined.process == nullptr && parameter.history.applied.ever() != Seen::NotObserved)
        std::tie(joined.process, joined.id) = std::pair(process.get(), id);
      joined.on_ranks.push_back(&parameter);
      joined.ranks.push_back(process->rank);
    }
    for (const auto& [tensor, leaf] : process->loose_leaves)
      last_step_ = std::max(last_step_, leaf.updated ? process->backwards[leaf.last_gradient].step : 0);
  }
  std::erase_if(parameters_, [](const TrainedParameter& each) { return each.process == nullptr; });
  by_name_.clear();
  for (const TrainedParameter& each : parameters_) {
    by_name_.emplace(each.parameter().name, by_name_.size());
    const uint32_t last = each.history().applied.last_yes;
    if (last != kNone && !each.learns_nothing_from())
      last_step_ = std::max(last_step_, each.process->backwards[last].step);
  }
}

const TrainedParameter* Learning::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? &parameters_[found->second] : nullptr;
}

bool has_settled(const Process& process) {
  // A factor that starts at zero holds back the gradients behind it for one step, and several can stand in a row.
  constexpr uint64_t kQuietSteps = 3;
  uint32_t latest = 0;
  for (const Parameter& parameter : process.parameters) {
    if (parameter.history.non_zero.yes > 0) latest = std::max(latest, parameter.history.non_zero.first_yes);
  }
  if (process.backwards.empty()) return true;
  if (process.steps.empty()) return process.backwards.size() > latest + kQuietSteps + process.values_lag;
  const Ordinal end = process.values_end();
  std::set<uint64_t> steps;
  for (const Step& step : process.steps) {
    if (step.has_rate && step.ordinal > process.backwards[latest].begin && step.ordinal <= end) steps.insert(step.step);
    if (steps.size() > kQuietSteps) return true;
  }
  return false;
}

}  // namespace gradblame
