#include "runtime/values/readings.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <cmath>

#include "runtime/core/mixing.h"
#include "runtime/recorder.h"
#include "runtime/values/batches.h"
#include "runtime/values/cuda_calls.h"
#include "runtime/values/layout.h"
#include "runtime/values/residency.h"

namespace gradblame::runtime {
namespace {

using c10::ScalarType;

constexpr double kHugeMagnitude = 0x1p40;

// Where a graph's capture cannot be seen, CUDA is left alone.
bool is_in_reach(const c10::TensorImpl* tensor) {
  return !is_on_device(tensor) || (tensor->key_set_.has(c10::DispatchKey::CUDA) && cuda::sees_captures());
}

Strided on_host(const c10::TensorImpl* tensor) {
  static constexpr int64_t kAdjacent = 1;
  const ScalarType type = type_of(tensor);
  Strided numbers{.first = static_cast<const char*>(compat::storage_of(tensor)->data_ptr_.get()) +
                           compat::offset_of(tensor) * tensor->dtype().itemsize(),
                  .format = format_of(type).value_or(FloatFormat::Float),
                  .sizes = {&tensor->numel_, 1},
                  .strides = {&kAdjacent, 1},
                  .parts = c10::isComplexType(type) ? 2 : 1};
  if (tensor->is_non_overlapping_and_dense_) return numbers;
  numbers.sizes = {compat::sizes_of(tensor).data(), compat::sizes_of(tensor).size()};
  numbers.strides = {compat::strides_of(tensor).data(), compat::strides_of(tensor).size()};
  return numbers;
}

// A program may map a file that is larger than the machine's memory, and use a few rows of it.
bool would_page_in(const c10::TensorImpl* tensor) {
  constexpr uint64_t kHarmlessBytes = 1 << 20;
  if (!compat::is_foreign(compat::storage_of(tensor)) || is_on_device(tensor)) return false;
  const uint64_t bytes = numbers_spanned(tensor) * tensor->dtype().itemsize();
  return bytes > kHarmlessBytes && !is_mostly_resident(on_host(tensor).first, bytes);
}

// FSDP frees the memory under tensors that live on.
bool are_in(const c10::Storage& memory, const WeakNumbers& numbers) {
  return memory && (numbers.offset + numbers.count) * c10::elementSize(numbers.type) <= memory.nbytes();
}

const char* first_on_host(const c10::Storage& memory, const WeakNumbers& numbers) {
  return static_cast<const char*>(memory.unsafeGetStorageImpl()->data_ptr_.get()) +
         numbers.offset * c10::elementSize(numbers.type);
}

}  // namespace

uint16_t Reading::classes() const {
  const double magnitude = number();
  if (std::isnan(magnitude)) return Operand::kNaN;
  if (magnitude >= kHugeMagnitude) return std::isinf(magnitude) ? Operand::kInf : Operand::kHuge;
  return magnitude == 0 ? Operand::kZero : magnitude == kUnknown ? Operand::kUnread : 0;
}

const std::vector<double>* Reading::sample() const {
  return results_ && is_ready() && results_->samples.contains(index_) ? &results_->samples.at(index_) : nullptr;
}

bool is_readable_in_place(const c10::TensorImpl* tensor) {
  const bool is_plain = typeid(*tensor) == typeid(c10::TensorImpl) && !compat::is_subclass(tensor) &&
                        !tensor->has_symbolic_sizes_strides_;
  return is_plain && is_in_reach(tensor) && lies_in_its_storage(tensor);
}

const c10::TensorImpl* dense_numbers_of(const c10::TensorImpl* tensor) {
  if (tensor == nullptr || c10::isComplexType(type_of(tensor)) || tensor->key_set_.has_all(c10::sparse_ks) ||
      tensor->key_set_.has_all(c10::sparse_csr_ks))
    return nullptr;
  const c10::TensorImpl* numbers = numbers_of(tensor);
  return numbers != nullptr && numbers->numel_ > 0 ? numbers : nullptr;
}

const c10::TensorImpl* numbers_of(const c10::TensorImpl* tensor) {
  if (tensor == nullptr || !format_of(type_of(tensor))) return nullptr;
  if (compat::is_subclass(tensor)) {
    const c10::TensorImpl* shard = local_shard_of != nullptr ? local_shard_of(tensor) : nullptr;
    return shard != nullptr && !compat::is_subclass(shard) ? numbers_of(shard) : nullptr;
  }
  const c10::DispatchKeySet keys = tensor->key_set_;
  if (keys.has_all(c10::sparse_ks))
    return numbers_of(static_cast<const at::SparseTensorImpl*>(tensor)->values_.unsafeGetTensorImpl());
  if (keys.has_all(c10::sparse_csr_ks))
    return numbers_of(static_cast<const at::SparseCsrTensorImpl*>(tensor)->values_.unsafeGetTensorImpl());
  return is_readable_in_place(tensor) ? tensor : nullptr;
}

std::string unread_device_of(const c10::TensorImpl* tensor) {
  const c10::DeviceType type = tensor->device_opt_.value_or(c10::kMeta).type();
  if (type == c10::kMeta || type == c10::kCPU || (type == c10::kCUDA && cuda::sees_captures())) return {};
  return type == c10::kCUDA ? "ROCm or a statically linked CUDA" : c10::DeviceTypeName(type, /*lower_case=*/true);
}

Reading read_magnitude(const c10::TensorImpl* numbers, Request request) {
  if (numbers == nullptr || numbers->numel_ == 0 || would_page_in(numbers)) return {};
  if (is_on_device(numbers)) return batches::ask_magnitude(numbers, request);
  return {largest_magnitude(on_host(numbers)), format_flag(type_of(numbers))};
}

Reading read_digest(const c10::TensorImpl* numbers) {
  if (numbers == nullptr || c10::isComplexType(type_of(numbers))) return {};
  if (numbers->numel_ == 0) return {0, format_flag(type_of(numbers))};
  if (would_page_in(numbers)) return {};
  if (is_on_device(numbers)) return batches::ask_digest(numbers);
  return {shortened_digest(sum_of_bits(on_host(numbers)), numbers->dtype().itemsize()), format_flag(type_of(numbers))};
}

Reading read_number(const c10::TensorImpl* numbers) {
  if (numbers == nullptr || numbers->numel_ != 1 || c10::isComplexType(type_of(numbers))) return {};
  if (is_on_device(numbers)) return batches::ask_number(numbers);
  return {Reading::other_than_unknown(number_at(on_host(numbers).first, type_of(numbers))), 0};
}

std::optional<WeakNumbers> adjacent_numbers(const c10::TensorImpl* numbers) {
  if (numbers == nullptr || !numbers->is_non_overlapping_and_dense_) return std::nullopt;
  const int64_t parts = c10::isComplexType(type_of(numbers)) ? 2 : 1;
  return WeakNumbers{compat::weak_storage_of(numbers), c10::toRealValueType(type_of(numbers)),
                     compat::offset_of(numbers) * parts, numbers->numel_ * parts};
}

Reading read_norm(const WeakNumbers& numbers, Request request) {
  if (numbers.count == 0) return {0, 0};
  const c10::Storage memory(numbers.memory.lock());
  if (!are_in(memory, numbers)) return {};
  if (!memory.device().is_cpu()) return batches::ask_norm(numbers, request);
  const FloatFormat format = format_of(numbers.type).value_or(FloatFormat::Float);
  return {norm_of(first_on_host(memory, numbers), format, numbers.count), format_flag(numbers.type)};
}

Reading read_sample(const WeakNumbers& numbers, const std::vector<int64_t>& offsets) {
  const c10::Storage memory(numbers.memory.lock());
  if (!are_in(memory, numbers)) return {};
  if (!memory.device().is_cpu() && !offsets.empty()) return batches::ask_sample(numbers, offsets);
  const auto width = static_cast<int64_t>(c10::elementSize(numbers.type));
  const char* first = first_on_host(memory, numbers);
  const auto results = std::make_shared<DeviceResults>();
  results->numbers = {0};
  std::vector<double>& sample = results->samples[0];
  sample.reserve(offsets.size());
  for (const int64_t offset : offsets) sample.push_back(number_at(first + offset * width, numbers.type));
  results->have_arrived = true;
  return {results, 0, format_flag(numbers.type)};
}

uint16_t format_flag(ScalarType type) {
  return type == ScalarType::Half ? Operand::kHalf : type == ScalarType::BFloat16 ? Operand::kBFloat : 0;
}

// Short enough that it does not give away a parameter of one number.
double shortened_digest(uint64_t sum, size_t width) {
  constexpr int kDigestBits = 16;
  return static_cast<double>(((sum & (UINT64_MAX >> (64 - 8 * width))) * kMixingFactor) >> (64 - kDigestBits));
}

}  // namespace gradblame::runtime
