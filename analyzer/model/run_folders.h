// Finds the jobs in output folders.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <vector>

#include "analyzer/model/job.h"

namespace gradblame {

// Says why there is nothing to analyse, and what to do.
class NoTrace : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

using NumberedPaths = std::vector<std::pair<int, std::filesystem::path>>;  // Oldest first.

NumberedPaths run_folders(const std::filesystem::path& output_folder);
NumberedPaths trace_files(const std::filesystem::path& run_folder);

// The jobs that have a process in run `run` (0: the latest), oldest first. `folder` may also be one run's folder.
// With several folders, one from each machine, their jobs are joined. Throws NoTrace if there is none.
std::vector<Job> load_jobs(const std::vector<std::filesystem::path>& folders, int run = 0);

}  // namespace gradblame
