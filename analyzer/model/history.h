// What a run showed of one parameter's learning on one rank. Times are indices into Process::backwards.
#pragma once

#include <algorithm>
#include <tuple>

#include "analyzer/model/values.h"

namespace gradblame {

enum class Seen : uint8_t { NotObserved, No, Yes };

// Consecutive observations with one answer.
struct Streak {
  uint32_t first = kNone, last = kNone;
  uint64_t observations = 0;

  uint32_t backwards() const { return observations == 0 ? 0 : last - first + 1; }

  static constexpr std::tuple kCounters{&Streak::first, &Streak::last, &Streak::observations};
  bool operator==(const Streak&) const = default;
};

// The answers to one question through a run. Of the stretches before the last only the longest is kept, so that a
// routed expert takes no more memory than any other layer.
struct Answers {
  uint64_t yes = 0, no = 0;
  uint32_t first_yes = kNone, last_yes = kNone, first_no = kNone;
  Streak final_no{};           // Since the last yes.
  uint32_t longest_pause = 0;  // In backwards: the longest stretch of no that a yes ended.

  void add(bool is_yes, uint32_t backward);
  Seen ever() const { return yes > 0 ? Seen::Yes : no > 0 ? Seen::No : Seen::NotObserved; }

  // It was yes, and has since been no for at least so many observations, and for far longer than ever before.
  bool has_stopped(uint64_t fewest_observations) const;

  static constexpr std::tuple kCounters{&Answers::yes, &Answers::no, &Answers::last_yes, &Answers::final_no};
  bool operator==(const Answers&) const = default;
};

// The size of a number, as a trace has it: its biased binary exponent. 0 if it is not known.
struct Trend {
  uint32_t first = 0, highest = 0, last = 0;

  void add(uint32_t exponent);
  uint32_t halvings() const { return highest - last; }  // From its peak to its last value.

  bool operator==(const Trend&) const = default;
};

struct History {
  Answers arrived{};   // At each step of its optimizer: did a gradient come since the step before?
  Answers non_zero{};  // Of each gradient. One that could not be read counts as yes.
  Answers applied{};   // No at each backward of the training loop; yes at each step on it, or write by hand.
  Answers has_rate{};  // At each step on its gradient.
  Answers moved{};     // Whether it ever has, and then at a steady rate.

  // Of the steps without an arrival, those at which it was not frozen.
  uint32_t first_awaited_in_vain = kNone, last_awaited_in_vain = kNone;

  Trend gradient{};                  // Of those that were sampled, and not zero.
  uint32_t optimizer = 0;            // The last that stepped it on a gradient.
  bool is_stepped_on_zeros = false;  // When it was last seen to stand still, its .grad was zero at the step.
  uint32_t changed_without_gradient = kNone;
  trace::StackId changed_at = 0;

  uint64_t steps() const { return has_rate.yes + has_rate.no; }  // Those on its gradient.
  uint32_t first_step() const { return std::min(has_rate.first_yes, has_rate.first_no); }

  static constexpr std::tuple kCounters{&History::arrived,  &History::non_zero, &History::applied,
                                        &History::has_rate, &History::moved,    &History::last_awaited_in_vain};
  bool operator==(const History&) const = default;
};

}  // namespace gradblame
