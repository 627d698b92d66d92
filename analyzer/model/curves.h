// Each step's loss, gradient norm and rate, for the whole job.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzer/model/process.h"

namespace gradblame {

struct Job;

struct CurvePoint {
  uint64_t step = 0;                 // By the optimizer's own count.
  Folded<Step>::Iterator made_by{};  // On the curve's process.
  std::optional<float> loss{};       // The mean over the ranks.
  std::optional<float> norm{};
  std::optional<float> clipped_norm{};  // Only if the optimizer read another gradient than backward left.
  std::optional<float> rate{};
  bool is_from_clip = false;  // The program's own clipping gave `norm`.

  std::optional<float> applied_norm() const { return clipped_norm ? clipped_norm : norm; }
};

struct Curve {
  std::string optimizer{};           // "AdamW", or "AdamW 2" for the job's second of that kind.
  const Process* process = nullptr;  // The first rank that has it.
  std::vector<CurvePoint> points{};
};

std::vector<Curve> join_curves(const Job& job);  // Job::curves() keeps the result.

}  // namespace gradblame
