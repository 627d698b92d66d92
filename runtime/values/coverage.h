// Which of a device's ops are read. Reading them all would multiply a step's launches, so a usual step has only those
// read that are cheap or that can make a NaN by themselves. A few steps are read in full.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime::values {

// A tensor up to this size is read whichever op made it.
inline constexpr int64_t kMostNumbersAlwaysRead = 4096;

// When an op and its derivative keep moderate finite numbers finite, and hand every NaN on.
enum class Tameness : uint8_t {
  Never,  // Also any op that is not known.
  Always,
  UnlessNarrowing,  // A copy, unless to a type of less range or from another device.
  ByLargeNumber,    // A division.
  ToWholePower,
  UnlessMasked,  // Attention.
};

Tameness tameness_of(std::string_view op);

// `arguments` are the op's.
bool is_tame(Tameness tameness, c10::ArrayRef<const c10::IValue> arguments);

// Orders the floating types by their largest number, which float32 and bfloat16 share.
int range_of(const c10::TensorImpl* tensor);

class Coverage {
 public:
  // From the end of one backward to the end of the next.
  static bool is_full() { return is_full_.load(std::memory_order_relaxed); }
  static void reset() {
    is_full_ = true;
    without_gradient_ = 0;
  }

  // Counts an op that runs with grad mode off. An evaluation or a generation is not read in full, however it falls.
  static bool has_many_without_gradient() { return ++without_gradient_ > kMostFullWithoutGradient; }

  // For a fault that is likely to show again: a zero gradient, or a NaN that was kept from the weights.
  void ask_for_full() {
    if (full_ < kFreeFull + backwards_ / kBackwardsPerFull)
      full_until_ = std::max(full_until_, backwards_ + 1 + kFullWhenAsked);
  }

  void end_backward() {
    without_gradient_ = 0;
    full_ += is_full() ? 1 : 0;
    is_full_ = ++backwards_ < full_until_;
  }

 private:
  static constexpr uint64_t kFullAtFirst = 4, kFullWhenAsked = 2, kFreeFull = 32, kBackwardsPerFull = 64;
  static constexpr uint64_t kMostFullWithoutGradient = 4096;
  static inline std::atomic<bool> is_full_{true};
  static inline std::atomic<uint64_t> without_gradient_{0};

  uint64_t backwards_ = 0, full_ = 0, full_until_ = kFullAtFirst;
};

}  // namespace gradblame::runtime::values
