// With --light, ops are recorded for the first steps, for a few at a steady rate, and again when something changes.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <optional>

#include "runtime/core/mixing.h"
#include "runtime/core/session.h"
#include "runtime/observers/rounds.h"

namespace gradblame::runtime {

class Light {
 public:
  static bool skips_ops() { return skips_ops_.load(std::memory_order_relaxed); }
  static void reset() { skips_ops_ = false; }

  // A backward's signature is the sum of these, so the order in which they come does not matter.
  void note(uint64_t gradient_or_collective) { signature_ += mixed(gradient_or_collective); }
  void note_trouble() { has_trouble_ = true; }

  // Decides for all up to the end of the next backward. Says whether ops are recorded again.
  bool end_backward(const Settings& settings, const Rounds& rounds, bool is_audited) {
    const bool was_light = skips_ops();
    const uint64_t signature = std::exchange(signature_, 0);
    ++backwards_;
    if (!was_light && known_.size() < kMostSignatures) known_.insert(signature);
    const bool has_changed = std::exchange(has_trouble_, false) || known_.count(signature) == 0;
    // Routed experts change in every step.
    const bool can_afford = full_after_changes_ <= settings.light_after + backwards_ / kLightPerFull;
    const bool is_due = backwards_ >= next_sample_ || is_audited;
    if (was_light && (is_due || (has_changed && can_afford))) sample_ = {backwards_, rounds.count(), !is_due};
    if (sample_ && is_complete(*sample_, rounds) && !is_audited) end_sample();
    const bool is_starting =
        backwards_ < settings.light_after ||
        (rounds.steps() < settings.light_after / kBackwardsPerFirstStep && backwards_ < kLongestStart);
    skips_ops_ = !is_starting && !sample_ && !is_audited;
    return was_light && !skips_ops();
  }

 private:
  static constexpr uint64_t kFewestInSample = 4, kMostInSample = 512, kStepsInSample = 3;
  static constexpr uint64_t kLightPerFull = 32, kFirstSample = 64;
  static constexpr uint64_t kBackwardsPerFirstStep = 4, kLongestStart = 1024, kMostSignatures = 4096;
  static inline std::atomic<bool> skips_ops_{false};

  // Backwards in a row whose ops are recorded, and the counts before them.
  struct Sample {
    uint64_t backwards, rounds;
    bool follows_change;
  };

  // It holds whole steps, however many backwards each accumulates. A loop that has stopped stepping has none.
  bool is_complete(const Sample& sample, const Rounds& rounds) const {
    const uint64_t length = backwards_ - sample.backwards;
    const bool awaits_step = !rounds.is_step_overdue() && length < kMostInSample;
    return length >= kFewestInSample && (rounds.count() - sample.rounds >= kStepsInSample || !awaits_step);
  }

  void end_sample() {
    const uint64_t length = backwards_ - sample_->backwards;
    full_after_changes_ += sample_->follows_change ? length : 0;
    next_sample_ = std::max(next_sample_, sample_->backwards + length * kLightPerFull);
    sample_.reset();
  }

  ska::flat_hash_set<uint64_t> known_;
  std::optional<Sample> sample_;
  uint64_t signature_ = 0, backwards_ = 0, full_after_changes_ = 0, next_sample_ = kFirstSample;
  bool has_trouble_ = false;
};

}  // namespace gradblame::runtime
