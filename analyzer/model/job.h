// The processes that trained together.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "analyzer/model/command_end.h"
#include "analyzer/model/curves.h"
#include "analyzer/model/learning.h"
#include "analyzer/text/wording.h"

namespace gradblame {

namespace ledger {
class JobLedger;
}

struct Job {
  // Of its first trace: which of the folders that were named, which run in it, and which file.
  struct Order {
    size_t folder = 0;
    int run = 0, file = 0;

    auto operator<=>(const Order&) const = default;
  };

  std::string name;      // Its run's folder, with a number if that run held several jobs: "run-3", "run-3.2".
  std::set<int> runs{};  // The run folders that its processes came from.
  Order order{};
  std::vector<std::unique_ptr<Process>> processes{};  // By rank.
  std::vector<NotJudged> problems{};                  // Files that could not be read.
  std::optional<NotJudged> lookalike{};               // Ranks that it lacks, which may be its own or another job's.

  // Only in the last job of a run.
  std::optional<CommandEnd> command_end{};
  std::string early_failure{};  // How a process ended that failed before it trained.

  int world_size() const;
  bool is_whole() const { return std::ssize(processes) >= world_size(); }
  bool hides_training() const { return processes[0]->hides_training; }
  bool observed(trace::Observation observation) const { return processes[0]->trace.observed(observation); }
  bool reads_values() const { return observed(trace::Observation::Values) && processes[0]->unread_device.empty(); }
  const Learning& learning() const { return histories ? *histories : histories.emplace(*this); }
  const std::vector<Curve>& curves() const {
    return joined_curves ? *joined_curves : joined_curves.emplace(join_curves(*this));
  }
  uint64_t last_backward_step() const;  // On any rank; 0 if no backward ran.
  std::vector<int> missing_ranks() const;
  size_t index_of(const Process& process) const;
  std::vector<std::string> parameter_names() const;

  // For text: "decoder.*", "layers.{0-11}.gate.*", "critic.*".
  std::vector<std::string> spoken(const std::vector<std::string>& names) const;

  mutable std::optional<NameFolder> folder{};
  mutable std::optional<Learning> histories{};
  mutable std::optional<std::vector<Curve>> joined_curves{};
  mutable std::shared_ptr<const ledger::JobLedger> ledger{};  // See ledger_of().
};

}  // namespace gradblame
