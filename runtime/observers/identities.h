// Gives tensors ids without keeping them alive. Addresses are reused within a few ops, and a weak reference to the
// tensor itself breaks swap_tensors, so a tensor is its address together with its version counter.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "runtime/core/session.h"
#include "runtime/observers/sweeps.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class Identities {
 public:
  struct Entry {
    compat::WeakCounter counter{c10::intrusive_ptr<c10::VariableVersion::VersionCounter>()};
    const void* inference_storage = nullptr;  // Inference tensors have no counter.
    trace::TensorId id = 0;
    uint32_t last_period = 0;
    uint32_t tracked_reads = 0;  // Of a leaf, in that period.
    uint32_t optimizer = 0;      // The last that was built on it.
    uint8_t periods = 0;         // In how many it was used.
    bool declared = false;
    bool is_gradient = false;
    bool had_node = false;
    bool got_gradient = false, awaits_update = false;
    bool announced_as_stand_in = false, is_gathered = false;
  };

  Entry* find(const c10::TensorImpl* tensor);
  Entry& entry(const c10::TensorImpl* tensor);

  // An op's input. Emits an Adopted event if its autograd node came from elsewhere than the op that returned it.
  Operand read(Session& session, const c10::TensorImpl* tensor);
  Operand describe(const c10::TensorImpl* tensor) { return operand(entry(tensor), tensor); }
  Operand create(const c10::TensorImpl* tensor) { return operand(reset(tensor, ++newest_), tensor); }
  // For the values inside a compiled region, of which only the results become tensors.
  trace::TensorId new_id() { return ++newest_; }
  void give_id(const c10::TensorImpl* tensor, trace::TensorId id) { reset(tensor, id); }
  // For a tensor that torch goes on to copy shallowly: the next unknown one on its memory takes its id.
  Operand create_for_memory(const c10::TensorImpl* tensor);
  void mark_gradient(const c10::TensorImpl* gradient, trace::TensorId parameter);

  // Periods are separated by backwards. A tensor that is used in several is lasting.
  void next_period();

 private:
  Entry& reset(const c10::TensorImpl* tensor, trace::TensorId id);
  Operand operand(Entry& entry, const c10::TensorImpl* tensor) const;
  void sweep();

  ska::flat_hash_map<const c10::TensorImpl*, Entry> entries_;
  std::vector<std::pair<compat::WeakStorage, trace::TensorId>> awaited_copies_;
  trace::TensorId newest_ = 0;
  uint32_t period_ = 1;
  Sweeps sweeps_;
};

}  // namespace gradblame::runtime
