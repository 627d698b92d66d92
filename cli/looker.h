// Analyses a live job in a process of its own, whose crash or slowness cannot reach the job.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "trace/reader.h"

namespace gradblame::cli {

class Looker {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Looker(Clock::duration least_interval) : least_interval_(least_interval) {}
  ~Looker();
  Looker(const Looker&) = delete;
  Looker& operator=(const Looker&) = delete;

  // It is idle, and has rested for long enough that looking takes at most a tenth of a core.
  bool is_due() const { return pid_ == 0 && Clock::now() >= next_look_; }
  Clock::time_point began() const { return began_; }

  // The look runs on the training machine, and inside the job's own limit on memory.
  static constexpr uint64_t kMostBytes = 1ULL << 30, kUnlimited = UINT64_MAX;

  void start(const std::function<std::string()>& look, uint64_t most_bytes = kMostBytes);
  std::optional<std::string> collect();  // What `look` returned, once it has; nothing if it threw.

  // How much of the traces a look can afford to read.
  trace::Extent extent() const { return times_out_of_memory_ == 0 ? trace::Extent::Whole : trace::Extent::Ends; }
  bool cannot_afford_any() const { return times_out_of_memory_ > 1; }

 private:
  Clock::duration least_interval_;
  Clock::time_point began_, next_look_ = Clock::now();
  pid_t pid_ = 0;
  int answer_ = -1;
  int times_out_of_memory_ = 0;
};

}  // namespace gradblame::cli
