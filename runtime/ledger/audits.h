// Chooses the steps whose gradients are sketched. The schedule counts only steps, so that all ranks agree on it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <bit>
#include <unordered_map>

#include "runtime/core/mixing.h"
#include "runtime/observers/rounds.h"

namespace gradblame::runtime {

// A cheap signature of how a round handles its gradients, taken in every step.
class Habits {
 public:
  void note_arrival(bool follows_clearing) { arrivals_ |= follows_clearing ? kOnCleared : kOnKept; }
  void note_line(uint32_t stack) {
    if (std::exchange(last_line_, stack) != stack && lines_.insert(stack).second) of_lines_ += mixed(stack);
  }
  void end_backward(bool has_ops) {
    // Equal backwards count as one, as their number may vary.
    if (const int kind = std::exchange(arrivals_, 0); kind != 0 && std::exchange(last_arrivals_, kind) != kind)
      of_backwards_ = mixed(of_backwards_ + kind);
    has_ops_ = has_ops_ && has_ops;
  }

  // Says whether no earlier round was like it.
  bool end_round() {
    if (known_.size() >= kMostKnown) return false;
    bool is_new = of_backwards_ != 0 && known_.insert(of_backwards_).second;
    if (has_ops_ && of_backwards_ != 0) is_new |= known_.insert(mixed(of_backwards_) + of_lines_).second;
    lines_.clear();
    of_backwards_ = of_lines_ = last_line_ = last_arrivals_ = 0;
    has_ops_ = true;
    return is_new;
  }

 private:
  static constexpr size_t kMostKnown = 4096;
  static constexpr int kOnCleared = 1, kOnKept = 2;  // What the gradients of a backward found in .grad.

  ska::flat_hash_set<uint64_t> known_;
  ska::flat_hash_set<uint32_t> lines_;
  uint64_t of_backwards_ = 0, of_lines_ = 0;
  uint32_t last_line_ = 0;
  int arrivals_ = 0, last_arrivals_ = 0;
  bool has_ops_ = true;
};

class Audits {
 public:
  // The first four, then pairs at doubling intervals: 7 and 8, 15 and 16, ... A pair shows what a step carries over.
  static bool is_scheduled(uint64_t step) {
    const uint64_t second = step + step % 2;
    return step <= kFirstSteps || std::has_single_bit(second) || second % kLongestInterval == 0;
  }

  void note_built(uint32_t optimizer, const Rounds& rounds) {
    if (optimizers_.try_emplace(optimizer).second) due_[optimizer] = {rounds.count(), backwards_};
  }
  void note_backward() { ++backwards_; }

  // Says whether the steps after it are audited because the loop has changed.
  bool note_step(uint32_t optimizer, const Rounds& rounds, bool has_new_habits) {
    Counts& counts = optimizers_[optimizer];
    const bool follows_change = ++counts.steps >= kFirstSteps && has_new_habits && can_afford_extra(rounds);
    if (follows_change) counts.audited_until = counts.steps + kStepsAfterChange;
    if (is_scheduled(counts.steps + 1) || counts.steps < counts.audited_until) {
      due_[optimizer] = {rounds.count(), backwards_};
    } else {
      due_.erase(optimizer);
    }
    is_near_ = is_scheduled(counts.steps + 2);
    return follows_change;
  }

  // Says whether an audit should be in progress.
  bool decide(const Rounds& rounds) {
    if (is_wanted_) audited_rounds_ += rounds.count() - decided_in_round_;
    decided_in_round_ = rounds.count();
    std::erase_if(due_, [&](const auto& each) {
      return rounds.count() > each.second.rounds + kMostRoundsOfOthers ||
             backwards_ > each.second.backwards + kMostBackwardsOfStep;
    });
    // A program may build a new optimizer for every step.
    is_wanted_ = !due_.empty() && audited_rounds_ <= kFirstRounds + rounds.count() / kRoundsPerAudited;
    return is_wanted_;
  }

  // Under --light, ops can be recorded again only from the end of a backward, and so from the step before.
  bool wants_ops() const { return is_wanted_ || is_near_; }

 private:
  static constexpr uint64_t kFirstSteps = 4, kLongestInterval = 2048;
  static constexpr uint64_t kStepsAfterChange = 4, kFirstChanges = 3, kRoundsPerChange = 512;
  static constexpr uint64_t kMostRoundsOfOthers = 8, kMostBackwardsOfStep = 256;
  static constexpr uint64_t kFirstRounds = 64, kRoundsPerAudited = 32;

  struct Counts {
    uint64_t steps = 0, audited_until = 0;
  };
  struct Since {
    uint64_t rounds, backwards;
  };

  bool can_afford_extra(const Rounds& rounds) {
    const bool can = changes_ < kFirstChanges + rounds.count() / kRoundsPerChange;
    changes_ += can ? 1 : 0;
    return can;
  }

  std::unordered_map<uint32_t, Counts> optimizers_;
  std::unordered_map<uint32_t, Since> due_;  // The optimizers whose next step is audited.
  uint64_t backwards_ = 0, changes_ = 0, audited_rounds_ = 0, decided_in_round_ = 0;
  bool is_wanted_ = false, is_near_ = false;
};

}  // namespace gradblame::runtime
