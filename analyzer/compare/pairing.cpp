#include "analyzer/compare/pairing.h"

#include <fmt/core.h>

#include "analyzer/compare/stages.h"

namespace gradblame::compare {
namespace {

constexpr double kMostShareOfOneUpdate = 0.3;
constexpr double kSameWeights = 1e-6;
constexpr size_t kMostStepsSearched = 512;

std::string obstacle_in(const Job& job) {
  using trace::Observation;
  if (!job.is_whole()) return fmt::format("has no trace of {}", rank_phrase(job.missing_ranks()));
  if (!job.problems.empty()) return "has a trace that cannot be read: " + job.problems[0].message;
  if (!job.observed(Observation::StepNumbers))
    return "was recorded by an older gradblame, or with --values off. Record it again";
  if (!job.reads_values())
    return fmt::format("trained on {}, whose values are not read", job.processes[0]->unread_device);
  if (job.curves().empty()) return "has no step of an optimizer";
  return "";
}

// The step of `steps` that begins with the weights of `start`, or nearly.
std::optional<uint64_t> step_beginning_as(const Round& start, const Job& job, const StoredSteps& steps) {
  std::optional<uint64_t> best;
  double least = INFINITY;
  const double one_update = distance_of(Gaps(start.weights, start.updated).all);
  for (size_t searched = 0; const auto& [step, rounds] : steps) {
    if (++searched > kMostStepsSearched || least == 0) break;
    const Round round(job, rounds[0]);
    for (const bool is_after : {false, true}) {
      const Gaps gaps(is_after ? round.updated : round.weights, start.weights);
      const double distance = gaps.all.empty() ? INFINITY : distance_of(gaps.all);
      if (distance >= least || distance > std::max(kMostShareOfOneUpdate * one_update, kSameWeights)) continue;
      least = distance;
      best = step + (is_after ? 1 : 0);
      if (!is_after && searched == 1) return best;  // A rate of zero may keep the weights for some steps.
    }
  }
  return best;
}

}  // namespace

std::vector<std::string> obstacles_between(const Job& first, const Job& second) {
  std::vector<std::string> obstacles;
  std::set<std::string_view> keys;
  for (size_t run = 0; const Job* job : {&first, &second}) {
    if (const std::string obstacle = obstacle_in(*job); !obstacle.empty())
      obstacles.push_back(fmt::format("{} {}", run_name(run), obstacle));
    for (const auto& process : job->processes) keys.insert(process->trace.property(trace::kKeyFingerprint));
    ++run;
  }
  keys.erase("");
  if (obstacles.empty() && keys.size() > 1)
    obstacles.emplace_back(
        "they were sketched with different keys. Record them with the same GRADBLAME_KEY, or the same file "
        "~/.config/gradblame/key, on every machine");
  return obstacles;
}

int64_t shift_between(const Job& first, const StoredSteps& first_steps, const Job& second,
                      const StoredSteps& second_steps) {
  if (first_steps.empty() || second_steps.empty()) return 0;
  const auto& [first_step, first_rounds] = *first_steps.begin();
  const auto& [second_step, second_rounds] = *second_steps.begin();
  // One that does not begin at step 1 has the optimizer's own count, though its weights may not have been loaded.
  const uint64_t later = std::max(first_step, second_step);
  if (later > 1 && first_steps.contains(later) && second_steps.contains(later) &&
      data_agreement(Round(first, first_steps.at(later)[0]), Round(second, second_steps.at(later)[0])) ==
          Agreement::Same)
    return 0;
  const std::optional<uint64_t> in_first =
      second_step == 1 ? step_beginning_as(Round(second, second_rounds[0]), first, first_steps) : std::nullopt;
  if (in_first) return static_cast<int64_t>(*in_first) - 1;
  const std::optional<uint64_t> in_second =
      first_step == 1 ? step_beginning_as(Round(first, first_rounds[0]), second, second_steps) : std::nullopt;
  return in_second ? 1 - static_cast<int64_t>(*in_second) : 0;
}

}  // namespace gradblame::compare
