// A fault of the loop counts if it recurs. Once in a while, as after a step that was skipped, it is no habit.
#pragma once

#include "analyzer/advice/faults/habit_onset.h"
#include "analyzer/ledger/ledger.h"
#include "analyzer/rules/rule.h"

namespace gradblame {

// What one audited step shows, by the line to blame. Nothing if the step cannot tell.
template <class Sighting, class Line = StackId>
using Sightings = std::optional<std::map<Line, Sighting>>;

template <class Sighting>
struct Habit {
  std::vector<Sighting> sightings;  // From its onset on.
  size_t steps;                     // The audited ones since then that could tell.
  HabitOnset onset;

  const Sighting& first() const { return sightings.front(); }

  template <class Test>
  bool is_mostly(Test test) const {
    return 2 * static_cast<size_t>(std::ranges::count_if(sightings, test)) > steps;
  }
};

inline const ledger::AuditedStep& first_rank_of(const ledger::AuditedStep& step) { return step; }
inline const ledger::AuditedStep& first_rank_of(const ledger::JointStep& step) { return *step.ranks[0]; }

// Where a habit begins among the steps that can tell; `seen` lists those that show it. It must show in most from there.
std::optional<size_t> start_of_habit(const std::vector<size_t>& seen, size_t steps);

// `steps` are one optimizer's, in order.
template <class Step, class Examine>
auto find_habits(const std::vector<const Step*>& steps, Examine examine) {
  using ByLine = typename decltype(examine(*steps[0]))::value_type;
  using Sighting = typename ByLine::mapped_type;
  std::map<typename ByLine::key_type, std::pair<std::vector<size_t>, std::vector<Sighting>>> seen;
  std::vector<const ledger::AuditedStep*> told;
  for (const Step* step : steps) {
    std::optional<ByLine> found = examine(*step);
    if (!found) continue;
    for (auto& [line, sighting] : *found) {
      seen[line].first.push_back(told.size());
      seen[line].second.push_back(std::move(sighting));
    }
    told.push_back(&first_rank_of(*step));
  }
  std::vector<Habit<Sighting>> habits;
  for (auto& [line, both] : seen) {
    auto& [places, sightings] = both;
    const std::optional<size_t> start = start_of_habit(places, told.size());
    if (!start) continue;
    const HabitOnset onset{told[places[*start]]->first_step_like_it(), places[*start] > 0};
    sightings.erase(sightings.begin(), sightings.begin() + static_cast<ptrdiff_t>(*start));
    habits.push_back({std::move(sightings), told.size() - places[*start], onset});
  }
  return habits;
}

using AuditedSteps = std::vector<const ledger::AuditedStep*>;
using JointSteps = std::vector<const ledger::JointStep*>;

std::vector<AuditedSteps> by_optimizer(const ledger::ProcessAudits& audits);
std::vector<JointSteps> by_optimizer(const ledger::JobLedger& ledger);

// Empty if the job's gradients were sketched; else why not, to follow the name of a check.
std::string why_no_ledger(const Job& job);

}  // namespace gradblame
