#include "analyzer/views/missed_steps.h"

#include <fmt/core.h>

#include <utility>

namespace gradblame {
namespace {

struct Pauses {
  size_t leading = 0, trailing = 0, longest_inner = 0, longest_start = 0;
};

Pauses pauses_of(const std::vector<bool>& reached) {
  Pauses pauses;
  for (size_t index = 0; index < reached.size(); ++index) {
    if (!reached[index]) {
      ++pauses.trailing;
      continue;
    }
    const size_t length = std::exchange(pauses.trailing, 0);
    if (length == index) {
      pauses.leading = length;
    } else if (length > pauses.longest_inner) {
      pauses.longest_inner = length;
      pauses.longest_start = index - length;
    }
  }
  return pauses;
}

}  // namespace

std::set<uint64_t> whole_steps_of(const Job& job) {
  std::set<uint64_t> steps;
  for (const auto& process : job.processes) {
    const bool ended_well = process->exited && process->exit_status == 0;
    for (const Backward& backward : process->backwards) {
      if (ended_well || backward.step < process->backwards.back().step) steps.insert(backward.step);
    }
  }
  return steps;
}

std::vector<std::vector<bool>> reached_in(const Job& job, const ParameterTable& table,
                                          const std::vector<uint64_t>& steps) {
  std::vector<std::vector<bool>> reached(table.entries.size(), std::vector<bool>(steps.size()));
  for (size_t number = 0; number < job.processes.size(); ++number) {
    const Process& process = *job.processes[number];
    for (const Backward& backward : process.backwards) {
      const auto step = std::ranges::lower_bound(steps, backward.step);
      if (step == steps.end() || *step != backward.step) continue;
      for (const ParameterId id : process.list(backward.reached)) {
        if (const uint32_t entry = table.entry_of[number][id]; entry != kNone)
          reached[entry][static_cast<size_t>(step - steps.begin())] = true;
      }
    }
  }
  return reached;
}

std::string pause_unlike(const std::vector<bool>& own, const std::vector<bool>& other,
                         const std::vector<uint64_t>& steps) {
  const Pauses mine = pauses_of(own), theirs = pauses_of(other);
  const size_t by_chance = std::max(mine.longest_inner, theirs.longest_inner);
  if (mine.trailing > theirs.trailing + by_chance)
    return fmt::format("gets no gradient from step {} on", steps[steps.size() - mine.trailing]);
  if (mine.leading > theirs.leading + by_chance)
    return fmt::format("gets no gradient before step {}", steps[mine.leading]);
  if (mine.longest_inner == 0 || theirs.longest_inner != 0) return {};
  const uint64_t first = steps[mine.longest_start], last = steps[mine.longest_start + mine.longest_inner - 1];
  return first == last ? fmt::format("gets no gradient in step {}", first)
                       : fmt::format("gets no gradient in steps {} to {}", first, last);
}

}  // namespace gradblame
