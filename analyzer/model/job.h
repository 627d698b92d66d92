// The processes that trained together, and how to find them in output folders.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "analyzer/model/process.h"

namespace gradblame {

struct Job {
  std::string name;      // Its run's folder, with a number if that run held several jobs: "run-3", "run-3.2".
  std::set<int> runs{};  // The run folders that its processes came from.
  std::vector<std::unique_ptr<Process>> processes{};  // By rank.
  std::vector<NotJudged> problems{};                  // Files that could not be read.

  int world_size() const;
  std::vector<int> missing_ranks() const;
  size_t index_of(const Process& process) const;
  std::vector<std::string> parameter_names() const;
};

// Says why there is nothing to analyse, and what to do.
class NoTrace : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The run-N folders of an output folder, oldest first.
std::vector<std::pair<int, std::filesystem::path>> run_folders(const std::filesystem::path& folder);

// The jobs that have a process in run `run` (0: the latest), oldest first. `folder` may also be one run's folder.
// With several folders, one from each machine, their jobs are joined. Throws NoTrace if there is none.
std::vector<Job> load_jobs(const std::vector<std::filesystem::path>& folders, int run = 0);

}  // namespace gradblame
