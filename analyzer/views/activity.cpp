#include "analyzer/views/activity.h"

#include <algorithm>

namespace gradblame {
namespace {

constexpr size_t kMostRows = 64, kMostStepColumns = 100, kMostBytes = 1'500'000, kBytesPerNumber = 6;

uint64_t divided_up(uint64_t count, uint64_t by) { return std::max<uint64_t>((count + by - 1) / by, 1); }

// The steps of one row's ranks, by column: how many had a backward, and how many of those reached each entry.
class RowCounter {
 public:
  RowCounter(size_t columns, size_t entries, uint64_t steps_per_column)
      : steps_per_column_(steps_per_column), steps_(columns), reached_(columns * entries), counted_in_(entries) {}

  void add(const Process& process, const std::vector<uint32_t>& entry_of) {
    std::map<std::pair<size_t, std::set<ListId>>, uint64_t> times;
    std::set<ListId> lists;
    for (size_t index = 0; index < process.backwards.size(); ++index) {
      const Backward& backward = process.backwards[index];
      if (backward.accumulates()) lists.insert(backward.reached);
      if (lists.empty() || (index + 1 < process.backwards.size() && process.backwards[index + 1].step == backward.step))
        continue;
      ++times[{std::min<size_t>((backward.step - 1) / steps_per_column_, steps_.size() - 1), std::move(lists)}];
      lists.clear();
    }
    for (const auto& [key, count] : times) {
      steps_[key.first] += count;
      ++round_;
      for (const ListId list : key.second) {
        for (const ParameterId id : process.list(list)) {
          if (entry_of[id] == kNone || counted_in_[entry_of[id]] == round_) continue;
          counted_in_[entry_of[id]] = round_;
          reached_[entry_of[id] * steps_.size() + key.first] += count;
        }
      }
    }
  }

  std::string strip(size_t entry) const {
    std::string letters(steps_.size(), Activity::kNoBackward);
    for (size_t column = 0; column < steps_.size(); ++column) {
      const uint64_t reached = reached_[entry * steps_.size() + column];
      if (steps_[column] == 0) continue;
      letters[column] = reached == 0               ? Activity::kNoGradient
                        : reached < steps_[column] ? Activity::kSome
                                                   : Activity::kAll;
    }
    return letters;
  }

 private:
  uint64_t steps_per_column_, round_ = 0;
  std::vector<uint64_t> steps_, reached_, counted_in_;
};

template <class Table, class Item>
uint32_t intern(Table& numbers, std::vector<Item>& items, const Item& item) {
  const auto [known, is_new] = numbers.try_emplace(item, static_cast<uint32_t>(items.size()));
  if (is_new) items.push_back(item);
  return known->second;
}

Activity activity_within(const Job& job, const ParameterTable& table, size_t most_rows, size_t most_columns) {
  Activity activity{.last_step = job.last_backward_step()};
  activity.steps_per_column = divided_up(activity.last_step, most_columns);
  const size_t ranks_per_row = divided_up(job.processes.size(), most_rows);
  std::unordered_map<std::string, uint32_t> strip_numbers;
  std::vector<std::vector<uint32_t>> maps(table.entries.size());
  for (size_t first = 0; first < job.processes.size(); first += ranks_per_row) {
    const size_t end = std::min(first + ranks_per_row, job.processes.size());
    activity.rows.emplace_back(job.processes[first]->rank, job.processes[end - 1]->rank);
    RowCounter counter(divided_up(activity.last_step, activity.steps_per_column), maps.size(),
                       activity.steps_per_column);
    for (size_t index = first; index < end; ++index) counter.add(*job.processes[index], table.entry_of[index]);
    for (size_t entry = 0; entry < maps.size(); ++entry)
      maps[entry].push_back(intern(strip_numbers, activity.strips, counter.strip(entry)));
  }
  std::map<std::vector<uint32_t>, uint32_t> map_numbers;
  for (const std::vector<uint32_t>& map : maps) activity.map_of.push_back(intern(map_numbers, activity.maps, map));
  return activity;
}

}  // namespace

Activity activity_of(const Job& job, const ParameterTable& table) {
  for (size_t rows = kMostRows, columns = kMostStepColumns;; rows /= 2, columns /= 2) {
    Activity activity = activity_within(job, table, rows, columns);
    size_t bytes = activity.maps.size() * activity.rows.size() * kBytesPerNumber;
    for (const std::string& strip : activity.strips) bytes += strip.size() + 3;
    if (bytes <= kMostBytes || rows == 1) return activity;
  }
}

}  // namespace gradblame
