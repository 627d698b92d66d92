// Where a tensor's numbers lie, and in which format.
#pragma once

#include <optional>

#include "runtime/observers/torch_compat.h"
#include "runtime/values/scan.h"

namespace gradblame::runtime {

inline c10::ScalarType type_of(const c10::TensorImpl* tensor) {
  auto type = tensor->dtype();
  return type.isScalarType() ? type.toScalarType() : c10::ScalarType::Undefined;
}

inline std::optional<FloatFormat> format_of(c10::ScalarType type) {
  switch (type) {
    case c10::ScalarType::Float:
    case c10::ScalarType::ComplexFloat:
      return FloatFormat::Float;
    case c10::ScalarType::Double:
    case c10::ScalarType::ComplexDouble:
      return FloatFormat::Double;
    case c10::ScalarType::Half:
      return FloatFormat::Half;
    case c10::ScalarType::BFloat16:
      return FloatFormat::BFloat;
    default:
      return std::nullopt;
  }
}

inline double number_at(const void* address, c10::ScalarType type) {
  switch (type) {
    case c10::ScalarType::Double:
      return *static_cast<const double*>(address);
    case c10::ScalarType::Half:
      return *static_cast<const c10::Half*>(address);
    case c10::ScalarType::BFloat16:
      return *static_cast<const c10::BFloat16*>(address);
    default:
      return *static_cast<const float*>(address);
  }
}

inline bool is_on_device(const c10::TensorImpl* tensor) { return !tensor->key_set_.has(c10::DispatchKey::CPU); }

// From its first number to its last; negative if a stride is.
inline int64_t numbers_spanned(const c10::TensorImpl* tensor) {
  if (tensor->is_contiguous_) return tensor->numel_;
  const c10::IntArrayRef sizes = compat::sizes_of(tensor), strides = compat::strides_of(tensor);
  int64_t span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (strides[axis] < 0) return -1;
    span += (sizes[axis] - 1) * strides[axis];
  }
  return span;
}

// What `expand` repeats counts once.
inline int64_t distinct_numbers(const c10::TensorImpl* tensor) {
  if (tensor->is_non_overlapping_and_dense_) return tensor->numel_;
  const c10::IntArrayRef sizes = compat::sizes_of(tensor), strides = compat::strides_of(tensor);
  int64_t count = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) count *= strides[axis] != 0 ? sizes[axis] : 1;
  return count;
}

// FSDP frees the storage under tensors that live on.
inline bool lies_in_its_storage(const c10::TensorImpl* tensor) {
  const c10::StorageImpl* storage = compat::storage_of(tensor);
  if (storage == nullptr || storage->size_bytes_is_heap_allocated_) return false;
  if (tensor->numel_ == 0) return true;
  const int64_t span = numbers_spanned(tensor);
  return span > 0 && storage->data_ptr_.get() != nullptr &&
         (compat::offset_of(tensor) + span) * tensor->dtype().itemsize() <= storage->nbytes();
}

}  // namespace gradblame::runtime
