// How two runs differ in what they train, in the steps that both of them ran.
#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

struct Difference {
  enum class About : uint8_t { Training, Optimizer, Reduction, Collective, Finding, Job };

  About about = About::Training;
  std::string subject{};  // For people: the folded names, or the call.
  std::vector<std::string> parameters{};
  std::string before{}, after{};
  Site site{};  // The line behind it.
  bool site_is_in_first = false;
  std::string job{};  // The second run's, if the runs have several.
};

constexpr auto words_for(Difference::About) {
  return std::to_array<std::string_view>({"training", "optimizer", "reduction", "collective", "finding", "job"});
}

struct Comparison {
  uint64_t steps = 0;           // Summed over the pairs of jobs, as the next.
  uint64_t steps_left_out = 0;  // Only one of the runs went on to them.
  size_t jobs = 0;
  std::vector<Difference> differences{};
  std::vector<std::string> not_judged{};

  Outcome outcome() const { return outcome_of(!differences.empty(), !not_judged.empty()); }
};

struct JudgedRun {
  std::vector<Job> jobs;
  std::vector<Report> reports;
};

// The jobs are paired in their order.
Comparison compare_runs(const JudgedRun& first, const JudgedRun& second);

}  // namespace gradblame
