// Finds the parameters, buffers and gradients behind a bare pointer, which is all that NCCL is given.
#include <algorithm>

#include "runtime/native/hooks/module_tree.h"
#include "runtime/native/native.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime::native {
namespace {

// 0 if it has no memory of its own.
uintptr_t first_byte(const c10::TensorImpl* tensor) {
  const c10::StorageImpl* storage = tensor != nullptr ? compat::storage_of(tensor) : nullptr;
  if (storage == nullptr || storage->data_ptr_.get() == nullptr) return 0;
  return reinterpret_cast<uintptr_t>(storage->data_ptr_.get()) + compat::offset_of(tensor) * tensor->dtype().itemsize();
}

class MemoryMap {
 public:
  void add(c10::TensorImpl* tensor) {
    if (known_.try_emplace(tensor, weak_tensor(tensor)).second) is_stale_ = true;
  }
  void mark_stale() { is_stale_ = true; }

  std::vector<const c10::TensorImpl*> find(uintptr_t begin, uint64_t bytes) {
    if (std::exchange(is_stale_, false)) rebuild();
    std::vector<const c10::TensorImpl*> found;
    auto extent = std::ranges::upper_bound(extents_, begin, {}, &Extent::begin);
    if (extent != extents_.begin() && std::prev(extent)->end > begin) --extent;
    for (; extent != extents_.end() && extent->begin < begin + bytes; ++extent) {
      const auto owner = extent->owner->lock();
      const c10::TensorImpl* tensor = !owner                ? nullptr
                                      : extent->is_gradient ? compat::gradient_of(owner.get())
                                                            : owner.get();
      if (first_byte(tensor) == extent->begin) found.push_back(tensor);
    }
    return found;
  }

 private:
  struct Extent {
    uintptr_t begin, end;
    const WeakTensor* owner;
    bool is_gradient;
  };

  void rebuild() {
    std::erase_if(known_, [](const auto& each) { return each.second.expired(); });
    extents_.clear();
    for (const auto& [address, weak] : known_) {
      const auto owner = weak.lock();
      if (!owner) continue;
      for (const c10::TensorImpl* tensor : {owner.get(), compat::gradient_of(owner.get())}) {
        if (const uintptr_t begin = first_byte(tensor); begin != 0)
          extents_.push_back({begin, begin + compat::bytes_of(tensor), &weak, tensor != owner.get()});
      }
    }
    std::ranges::sort(extents_, {}, &Extent::begin);
  }

  std::unordered_map<const c10::TensorImpl*, WeakTensor> known_;
  std::vector<Extent> extents_;
  bool is_stale_ = false;
};

}  // namespace

void add_to_memory_map(Session& session, c10::TensorImpl* tensor) { session.table<MemoryMap>().add(tensor); }
void note_gradients_moved(Session& session) { session.table<MemoryMap>().mark_stale(); }

std::vector<const c10::TensorImpl*> tensors_in(Session& session, const void* memory, uint64_t bytes) {
  if (memory == nullptr || bytes == 0) return {};
  tell_modules(session);
  return session.table<MemoryMap>().find(reinterpret_cast<uintptr_t>(memory), bytes);
}

}  // namespace gradblame::runtime::native
