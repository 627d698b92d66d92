// Tells which recent result a raw pointer lies in. Only a C++ program needs it, and only there is it filled.
#pragma once

#include <array>
#include <optional>

#include "runtime/core/session.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class RecentResults {
 public:
  static inline bool are_wanted = false;

  void add(const c10::TensorImpl* tensor, Operand operand) {
    if (compat::storage_of(tensor) != nullptr)
      results_[count_++ % results_.size()] = {compat::weak_storage_of(tensor), operand};
  }

  std::optional<Operand> holding(const void* memory) const {
    for (size_t age = 1; age <= results_.size(); ++age) {
      const auto& [weak, operand] = results_[(count_ - age) % results_.size()];
      const auto storage = weak.lock();
      const auto offset =
          storage ? reinterpret_cast<uintptr_t>(memory) - reinterpret_cast<uintptr_t>(storage->data_ptr_.get()) : 0;
      if (storage && offset < storage->size_bytes_.as_int_unchecked()) return operand;
    }
    return std::nullopt;
  }

 private:
  static constexpr size_t kResultsKept = 64;

  struct Result {
    compat::WeakStorage storage{c10::intrusive_ptr<c10::StorageImpl>()};
    Operand operand{};
  };

  std::array<Result, kResultsKept> results_{};
  size_t count_ = 0;
};

}  // namespace gradblame::runtime
