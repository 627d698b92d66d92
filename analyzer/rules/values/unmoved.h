// Why a parameter that an optimizer steps does not move.
#pragma once

#include "analyzer/advice/faults/no_update.h"
#include "analyzer/model/job.h"

namespace gradblame {

// A warm-up's first rate is zero, and its next few may be too small to show.
inline constexpr uint64_t kFewestAtZeroRate = 4, kFewestRoundedAway = 8;

inline const Optimizer& last_optimizer_of(const TrainedParameter& each) {
  return each.process->optimizers.at(each.history().optimizer);
}

class Unmoved {
 public:
  explicit Unmoved(const Job& job);

  // For one that never moved, although its gradients were not zero.
  static bool applies_to(const TrainedParameter& each);
  NoUpdate explain(const TrainedParameter& each);
  bool is_harmless(const TrainedParameter& each) const;
  static bool is_too_early(const TrainedParameter& each);
  static bool may_be_warming_up(const TrainedParameter& each);

  bool others_move() const { return others_move_; }
  StackId cast_of(const Process& process, ParameterId id);  // Where the program's own line last narrowed it; or 0.

 private:
  bool others_move_ = false;
  uint32_t largest_gradient_ = 0;
  std::map<const Process*, std::map<ParameterId, StackId>> casts_;
};

}  // namespace gradblame
