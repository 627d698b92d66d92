// One number about a tensor's values: at once for the host's memory, and later for a device's.
// Nothing here may be called under the session's lock.
#pragma once

#include <atomic>
#include <cmath>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/core/session.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

struct DeviceResults {
  std::vector<double> numbers{};
  std::unordered_map<size_t, std::vector<double>> samples{};  // Of the readings that are several numbers.
  std::atomic<bool> have_arrived{false};
};

class Reading {
 public:
  static constexpr double kUnknown = -1;

  Reading() = default;  // Of a tensor that was not read.
  Reading(double number, uint16_t format) : number_(number), format_(format) {}
  Reading(std::shared_ptr<const DeviceResults> results, size_t index, uint16_t format)
      : results_(std::move(results)), index_(index), format_(format) {}

  // For a number that may be negative: moves it off kUnknown, by less than a float can tell.
  static double other_than_unknown(double number) { return number == kUnknown ? std::nextafter(number, 0.0) : number; }

  bool is_ready() const { return !results_ || results_->have_arrived; }
  bool is_known() const { return number() != kUnknown; }
  double number() const { return !results_ ? number_ : is_ready() ? results_->numbers[index_] : kUnknown; }
  const std::vector<double>* sample() const;   // Null if it is not known.
  uint16_t format() const { return format_; }  // Operand::kHalf, kBFloat or 0.

  // Of a magnitude, as Operand's flags: 0 for the usual class.
  uint16_t classes() const;
  bool is_non_finite() const { return (classes() & Operand::kNonFinite) != 0; }
  bool is_zero() const { return number() == 0; }
  bool may_be_unusual() const { return !is_ready() || is_zero() || is_non_finite(); }

 private:
  double number_ = kUnknown;
  std::shared_ptr<const DeviceResults> results_;
  size_t index_ = 0;
  uint16_t format_ = 0;
};

// What a reading is worth on a device, where it has a price.
struct Request {
  bool is_needed = true;    // Else it is given up where it would take a launch of its own.
  bool is_lasting = false;  // It is sent before the program can free it, so holding it costs no memory.
};
inline constexpr Request kOfWeight{.is_needed = true, .is_lasting = true};

// Of any type: it is plain and dense, on a device that is read, and its memory is there.
bool is_readable_in_place(const c10::TensorImpl* tensor);

// The dense tensor that holds a tensor's numbers: itself, a sparse one's values or a DTensor's shard. Null if there is
// none that can be read.
const c10::TensorImpl* numbers_of(const c10::TensorImpl* tensor);

// As that, but null where its numbers are not each in their place, or are complex.
const c10::TensorImpl* dense_numbers_of(const c10::TensorImpl* tensor);

// Where a tensor lies, without keeping it alive.
struct WeakNumbers {
  compat::WeakStorage memory;
  c10::ScalarType type;
  int64_t offset, count;
};

// Its name, if the tensor has values on a kind of device that is not read; else empty.
std::string unread_device_of(const c10::TensorImpl* tensor);

// These take what numbers_of() gave.
Reading read_magnitude(const c10::TensorImpl* numbers, Request request = {});  // The largest; NaN if any is.
Reading read_digest(const c10::TensorImpl* numbers);

Reading read_number(const c10::TensorImpl* numbers);  // Of a tensor that has only one, with its sign.

// Nothing if there are gaps between them. Complex numbers count as two.
std::optional<WeakNumbers> adjacent_numbers(const c10::TensorImpl* numbers);

// The Euclidean one. Unknown if the program has freed them. No write to them is noticed until they are sent.
Reading read_norm(const WeakNumbers& numbers, Request request = {});

// Those at `offsets` from the first. Unknown if the program has freed them.
Reading read_sample(const WeakNumbers& numbers, const std::vector<int64_t>& offsets);

uint16_t format_flag(c10::ScalarType type);
double shortened_digest(uint64_t sum, size_t width);

}  // namespace gradblame::runtime
