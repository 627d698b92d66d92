#include "analyzer/model/job.h"

#include <algorithm>

namespace gradblame {

int Job::world_size() const { return processes.empty() ? 0 : processes[0]->world_size; }

uint64_t Job::last_backward_step() const {
  uint64_t step = 0;
  for (const auto& process : processes) {
    if (!process->backwards.empty()) step = std::max(step, process->backwards.back().step);
  }
  return step;
}

std::vector<int> Job::missing_ranks() const {
  std::set<int> present;
  for (const auto& process : processes) present.insert(process->rank);
  std::vector<int> missing;
  for (int rank = 0; rank < world_size(); ++rank) {
    if (!present.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

size_t Job::index_of(const Process& process) const {
  return static_cast<size_t>(
      std::find_if(processes.begin(), processes.end(), [&](const auto& each) { return each.get() == &process; }) -
      processes.begin());
}

std::vector<std::string> Job::spoken(const std::vector<std::string>& names) const {
  if (!folder) folder.emplace(parameter_names());
  std::vector<std::string> folded = folder->fold(names);
  for (std::string& each : folded) each = processes.at(0)->spoken(each);
  std::set<std::string> seen;
  std::erase_if(folded, [&](const std::string& each) { return !seen.insert(each).second; });
  return folded;
}

std::vector<std::string> Job::parameter_names() const {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const auto& process : processes) {
    for (const Parameter& parameter : process->parameters) {
      if (!parameter.is_buffer && !parameter.is_dropped() && seen.insert(parameter.name).second)
        names.push_back(parameter.name);
    }
  }
  return names;
}

}  // namespace gradblame
