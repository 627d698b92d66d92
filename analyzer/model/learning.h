// The histories of a job's parameters, joined over its ranks. The rules, the verdict and must-train all read them.
#pragma once

#include <optional>

#include "analyzer/model/process.h"

namespace gradblame {

struct Job;

// One of History's questions, and how many times in a row its answer must be no at the end of a run to count.
struct Question {
  Answers History::*answers;
  uint64_t fewest;
};
inline constexpr Question kArrived{&History::arrived, 2}, kNonZero{&History::non_zero, 2},
    kApplied{&History::applied, 4}, kHasRate{&History::has_rate, 4}, kMoved{&History::moved, 2};

// A parameter that got a gradient or a step on some rank.
struct TrainedParameter {
  const Process* process = nullptr;  // With `id`, the first such rank.
  ParameterId id = 0;
  std::vector<const Parameter*> on_ranks{};
  std::vector<int> ranks{};

  const Parameter& parameter() const { return process->parameters[id]; }
  const History& history() const { return parameter().history; }

  Seen ever(Question question) const;  // On any rank.
  bool had_usable_gradient() const;

  // The stretch of no that ends the run, if it does so on every rank.
  std::optional<Streak> stopped(Question question) const;

  // The step from which it has not learned; none if it learns for as long as it is trained.
  std::optional<uint64_t> learns_nothing_from() const;
};

class Learning {
 public:
  explicit Learning(const Job& job);

  // Empty if a trace lacks steps, as what is told only once may lie in them.
  const std::vector<TrainedParameter>& parameters() const { return parameters_; }
  const TrainedParameter* find(std::string_view name) const;

  // Whether anything still learned in this step or a later one, and did not stop.
  bool goes_on_from(uint64_t step) const { return last_step_ >= step; }

 private:
  std::vector<TrainedParameter> parameters_;
  std::unordered_map<std::string_view, size_t> by_name_;
  uint64_t last_step_ = 0;
};

// Whether enough steps have passed since any parameter got its first gradient that was not zero.
bool has_settled(const Process& process);

}  // namespace gradblame
