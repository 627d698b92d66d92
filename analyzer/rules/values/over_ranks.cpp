#include "analyzer/rules/values/over_ranks.h"

namespace gradblame {

bool has_settled(const Process& process) {
  // A factor that starts at zero holds back the gradients behind it for one step, and several can stand in a row.
  constexpr uint64_t kQuietSteps = 3;
  uint32_t latest = 0;
  for (const Parameter& parameter : process.parameters) {
    if (parameter.values.first_non_zero != kNone) latest = std::max(latest, parameter.values.first_non_zero);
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

std::vector<ValuesOverRanks> values_over_ranks(const Job& job) {
  std::vector<ValuesOverRanks> all;
  std::unordered_map<std::string_view, size_t> by_name;
  for (const auto& process : job.processes) {
    if (process->has_gaps || !process->trace.cut_short().empty()) return {};
    for (ParameterId id = 0; id < process->parameters.size(); ++id) {
      const Parameter& parameter = process->parameters[id];
      if (parameter.replaced) continue;
      const auto [entry, is_new] = by_name.try_emplace(parameter.name, all.size());
      ValuesOverRanks& merged = is_new ? all.emplace_back() : all[entry->second];
      if (merged.process == nullptr && parameter.gradients > 0)
        std::tie(merged.process, merged.id) = std::pair(process.get(), id);
      merged.ranks.push_back(process->rank);
      merged.was_non_zero |= parameter.values.first_non_zero != kNone;
      merged.had_usable_gradient |= parameter.values.had_usable_gradient;
      merged.has_moved |= parameter.values.has_moved;
    }
  }
  std::erase_if(all, [](const ValuesOverRanks& each) { return each.process == nullptr; });
  return all;
}

}  // namespace gradblame
