// Counts backwards and steps. A round is the backwards that a loop accumulates, with the steps that follow them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace gradblame::runtime {

class Rounds {
 public:
  void note_backward() { ++open_backwards_; }
  void note_step() {
    ++steps_;
    rounds_ += open_backwards_ > 0 ? 1 : 0;
    longest_ = std::max(longest_, std::exchange(open_backwards_, 0));
  }

  uint64_t steps() const { return steps_; }
  uint64_t count() const { return rounds_; }
  uint64_t open_backwards() const { return open_backwards_; }

  // No optimizer has stepped yet, or none has for longer than ever before.
  bool is_step_overdue() const { return rounds_ == 0 || open_backwards_ > longest_; }

 private:
  uint64_t steps_ = 0, rounds_ = 0, open_backwards_ = 0, longest_ = 0;
};

}  // namespace gradblame::runtime
