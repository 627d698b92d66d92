// The secret that chooses which numbers of a tensor a sketch samples, and how it combines them. No trace holds it.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "trace/audit.h"

namespace gradblame::runtime::ledger {

using trace::kSampleSize;

class Key {
 public:
  // GRADBLAME_KEY, or else the one in the user's configuration folder, which is made on first use.
  static const Key& of_user();

  explicit Key(const std::string& secret);

  const std::string& fingerprint() const { return fingerprint_; }

  // Data's digest sums the sine of each number times this. Neighbouring integers then give unrelated values, and
  // rounding changes that of a float only a little.
  double frequency(bool of_integers) const { return of_integers ? kIntegerFrequency * frequency_ : frequency_; }

  // The sample has one number from each of kSampleSize equal stretches of a tensor, or all of a smaller one.
  int64_t position(int64_t slot, int64_t count) const;

  // `sample` has the numbers of `slots` only, as a shard has. The others count as zero.
  std::vector<float> sketch(std::span<const uint8_t> slots, std::span<const double> sample, int64_t count) const;

 private:
  static constexpr double kIntegerFrequency = 1000;

  std::string fingerprint_;
  double frequency_ = 0;
  std::array<double, kSampleSize> within_stretch_{};
  std::array<std::array<float, trace::kSketchSize>, kSampleSize> weights_{};
};

}  // namespace gradblame::runtime::ledger
