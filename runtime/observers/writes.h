// Remembers the latest writes to each piece of memory, whether or not they bump a version counter.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/core/session.h"
#include "runtime/observers/sweeps.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

class Writes {
 public:
  struct Write {
    Ordinal ordinal = 0;
    StackId stack = 0;
    trace::StringId op = 0;
    Operand tensor{};
    uint32_t flags = 0;
    const void* counter = nullptr;
    const void* rebound = nullptr;  // The one tensor that it changes, if it is an assignment to .data.
    uint64_t first_byte = 0, end_byte = 0;
    uint64_t sequence = 0;
  };

  // Called before the event of the op that writes is emitted.
  void add(Session& session, const c10::TensorImpl* tensor, Write write);

  // `target.data = source`
  void add_rebinding(Session& session, const c10::TensorImpl* target, const c10::TensorImpl* source, Write write);

  // False only if nothing at all has been written since the node was made. It needs no lock.
  static bool may_follow(const compat::Node& node) {
    const uint64_t last = last_write_.load(std::memory_order_relaxed),
                   own = moment(node.thread_id(), node.sequence_nr());
    return last != 0 && (last >> kSequenceBits != own >> kSequenceBits || last >= own);
  }

  bool was_written(const c10::TensorImpl* tensor) const;

  // The first write after op `saved_by` that reached the tensor; if `noticed`, that shares its version counter.
  std::optional<Write> first_after(const c10::TensorImpl* tensor, Ordinal saved_by, bool noticed);

  // Asks for an Updated event when the parameter is next written.
  void watch(const c10::TensorImpl* tensor, Operand parameter);
  void report_update(Session& session, const c10::TensorImpl* tensor);

  // Whether any of the tensors that awaited an update has been written since the last call.
  void await_update(const c10::TensorImpl* tensor) { history(tensor).awaits_update = true; }
  bool take_update() { return std::exchange(saw_update_, false); }

  void end_backward();

 private:
  static constexpr size_t kWritesKept = 6;
  static constexpr int kSequenceBits = 44;

  static uint64_t moment(uint64_t thread, uint64_t sequence) { return (thread << kSequenceBits) + sequence; }
  static void note_moment() {
    last_write_.store(moment(at::RecordFunction::currentThreadId(), at::sequence_number::peek()),
                      std::memory_order_relaxed);
  }

  struct History {
    c10::weak_intrusive_ptr<c10::intrusive_ptr_target> memory{c10::intrusive_ptr<c10::intrusive_ptr_target>()};
    c10::SmallVector<Write, 1> writes{};  // Oldest first.
    std::vector<Operand> watched{};
    bool awaits_update = false;
  };

  History& history(const c10::TensorImpl* tensor);
  void sweep();

  static inline std::atomic<uint64_t> last_write_{0};
  ska::flat_hash_map<const void*, History> histories_;
  Sweeps sweeps_;
  bool saw_update_ = false;
};

}  // namespace gradblame::runtime
