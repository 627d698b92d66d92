// Notes where values are NaN, Inf or all zero. These take the session's lock themselves, and read outside it.
#pragma once

#include <bit>
#include <span>
#include <unordered_map>

#include "runtime/observers/thread_state.h"
#include "runtime/values/pending.h"

namespace gradblame::runtime::values {

inline std::atomic<ValueChecks> checks{ValueChecks::Off};

// After a loss or a gradient that was not finite, each optimizer's weights are read at its next step.
class Doubts {
 public:
  void raise() { ++raised_; }
  bool take(uint32_t optimizer) { return std::exchange(seen_[optimizer], raised_) != raised_; }

 private:
  uint64_t raised_ = 0;
  std::unordered_map<uint32_t, uint64_t> seen_;
};

inline bool are_checked() { return checks.load(std::memory_order_relaxed) != ValueChecks::Off; }

inline bool may_check_ops() { return checks.load(std::memory_order_relaxed) >= ValueChecks::OpsOnHost; }

inline bool checks_ops_on(const c10::TensorImpl* numbers) {
  return numbers != nullptr && may_check_ops() &&
         (checks.load(std::memory_order_relaxed) == ValueChecks::Ops || !is_read_later(numbers));
}

// 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
inline bool is_sample(uint64_t count) { return count != 0 && count >> std::countr_zero(count) <= 3; }

struct OpenOp {
  // Weak, and only while the op runs: a boxed call may free its arguments before it ends.
  std::vector<compat::WeakTensor> inputs;
  std::vector<const void*> memories;  // A result on one of the inputs' is a view.
  Readings early;                     // By input, if they were read before the op.
  std::vector<bool> odd_numbers;      // By input: a plain Inf or NaN, which is part of the op and not its data.
  bool has_indices = false;
};

struct OpenNode {
  const void* node = nullptr;
  Readings inputs{};
  const void* memory = nullptr;  // Of its first input, which a view or a sum hands on as it is.
  int64_t numbers = 0;
};

// On one thread.
struct InProgress {
  OpenOp op;
  std::vector<OpenNode> nodes;
  OpenNode ended_node;
};

inline InProgress& in_progress() {
  std::shared_ptr<InProgress>& own = this_thread().values;
  if (!own) own = std::make_shared<InProgress>();
  return *own;
}

// forward.cpp. The op is the thread's current one.
void begin_op(ThreadState& thread);
void end_op(ThreadState& thread, const at::RecordFunction& record, Ordinal op);

// gradients.cpp
void begin_backward(std::span<c10::TensorImpl* const> losses, Ordinal call);
void begin_node(const compat::Node& node, const at::RecordFunction& record);
void end_node();
void note_arrival(const compat::Node& node, const at::RecordFunction& record, Operand parameter, Ordinal arrival);
Ordinal last_op_to_spoil_a_gradient(Session& session);  // Under the lock; 0 if none did in this backward.
std::vector<SymbolPatch> gradient_patches();

void tell_arrived_readings();

}  // namespace gradblame::runtime::values
