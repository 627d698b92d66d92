// Finds the jobs in output folders.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <vector>

#include "analyzer/model/job.h"
#include "trace/run_folder.h"

namespace gradblame {

// Says why there is nothing to analyse, and what to do.
class NoTrace : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The jobs that have a process in run `run` (0: the latest), oldest first. `folder` may also be one run's folder.
// With several folders, one from each machine, their jobs are joined. Throws NoTrace if there is none.
std::vector<Job> load_jobs(const std::vector<std::filesystem::path>& folders, int run = 0,
                           trace::Extent extent = trace::Extent::Whole);

}  // namespace gradblame
