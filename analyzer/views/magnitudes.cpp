#include "analyzer/views/magnitudes.h"

#include <bit>

namespace gradblame {
namespace {

// 1, 2, 3, 4, 6, 8, 12, ..., as the recorder samples.
std::vector<uint64_t> columns_up_to(uint64_t last) {
  std::vector<uint64_t> steps;
  for (uint64_t step = 1; step < last; step += std::max<uint64_t>(std::bit_floor(step) / 2, 1)) steps.push_back(step);
  steps.push_back(last);
  return steps;
}

int cell_of(const Event& event) {
  if (event.inputs[0].has(Operand::kNonFinite)) return Magnitudes::kNonFinite;
  if (event.inputs[0].has(Operand::kZero)) return Magnitudes::kZero;
  const int exponent = static_cast<int>(std::min<uint32_t>(event.subject, 2 * trace::kExponentBias));
  return exponent != 0 ? exponent - trace::kExponentBias : Magnitudes::kNoSample;
}

void keep_larger(std::vector<int>& cells, const std::vector<int>& others) {
  for (size_t column = 0; column < others.size(); ++column) cells[column] = std::max(cells[column], others[column]);
}

}  // namespace

Magnitudes magnitudes_of(const Job& job, const ParameterTable& table) {
  uint64_t last = 0;
  for (const auto& process : job.processes) {
    if (!process->backwards.empty() && process->trace.observed(trace::Observation::Values))
      last = std::max(last, process->backwards.back().step);
  }
  if (last == 0) return {};
  Magnitudes all{columns_up_to(last)};
  for (const ParameterTable::Entry& entry : table.entries)
    all.rows.push_back(
        {entry.process->spoken(entry.parameter().name), std::vector(all.steps.size(), Magnitudes::kNoSample)});
  for (size_t number = 0; number < job.processes.size(); ++number) {
    const Process& process = *job.processes[number];
    // The last sample of a column stands, so that a step which a scaler dropped does not hide the rest.
    std::vector<std::vector<int>> own(process.parameters.size());
    process.trace.visit_landmarks_of({Kind::GradientValues}, [&](Ordinal ordinal, const Event& event) {
      const std::optional<ParameterId> owner = process.gradient_owner(event);
      const uint32_t backward = event.value < ordinal ? process.backward_before(ordinal - event.value) : kNone;
      if (!owner || backward == kNone) return;
      const auto column = std::ranges::lower_bound(all.steps, std::min(process.backwards[backward].step, last));
      own[*owner].resize(all.steps.size(), Magnitudes::kNoSample);
      own[*owner][static_cast<size_t>(column - all.steps.begin())] = cell_of(event);
    });
    for (ParameterId id = 0; id < own.size(); ++id) {
      if (table.entry_of[number][id] != kNone) keep_larger(all.rows[table.entry_of[number][id]].cells, own[id]);
    }
  }
  if (std::ranges::all_of(all.rows,
                          [](const Magnitudes::Row& row) { return row.cells.back() == Magnitudes::kNoSample; })) {
    all.steps.pop_back();
    for (Magnitudes::Row& row : all.rows) row.cells.pop_back();
  }
  return all;
}

Magnitudes by_layer(const Magnitudes& all, const std::vector<size_t>& entries, size_t most_rows) {
  std::vector<const Magnitudes::Row*> sampled;
  std::vector<std::string> names;
  for (const size_t entry : all.rows.empty() ? std::vector<size_t>() : entries) {
    const Magnitudes::Row& row = all.rows[entry];
    if (std::ranges::all_of(row.cells, [](int cell) { return cell == Magnitudes::kNoSample; })) continue;
    sampled.push_back(&row);
    names.push_back(row.label);
  }
  Magnitudes joined{all.steps};
  for (const Layer& layer : layers_of(names, most_rows)) {
    Magnitudes::Row& row = joined.rows.emplace_back(Magnitudes::Row{layer.name, sampled[layer.members[0]]->cells});
    for (const size_t member : layer.members) keep_larger(row.cells, sampled[member]->cells);
  }
  return joined;
}

}  // namespace gradblame
