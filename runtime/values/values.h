// Notes where values are NaN, Inf or all zero. These take the session's lock themselves, and read outside it.
#pragma once

#include <torch/csrc/autograd/anomaly_mode.h>

#include <bit>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "runtime/observers/thread_state.h"
#include "runtime/recorder.h"
#include "runtime/values/batches.h"
#include "runtime/values/coverage.h"
#include "runtime/values/layout.h"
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

inline bool may_check_ops() { return checks.load(std::memory_order_relaxed) >= ValueChecks::LikelyOps; }

// Whether only some of a device's ops are read at present. The host's all are.
inline bool is_selective() {
  return checks.load(std::memory_order_relaxed) == ValueChecks::LikelyOps && !Coverage::is_full() &&
         !torch::autograd::AnomalyMode::is_enabled();
}

inline bool leaves_ops_unread() { return batches::are_used() && is_selective(); }

// 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
inline bool is_sample(uint64_t count) { return count != 0 && count >> std::countr_zero(count) <= 3; }

// As is_sample(), twice as often, and never far apart. What is read then is told only if it has changed.
inline bool is_steady_sample(uint64_t count) {
  constexpr uint64_t kLongestInterval = 64;
  return count != 0 && (count % kLongestInterval == 0 || count >> std::countr_zero(count) <= 7);
}

struct OpenOp {
  // Weak, and only while the op runs: a boxed call may free its arguments before it ends.
  std::vector<compat::WeakTensor> inputs;
  std::vector<const void*> memories;  // A result on one of the inputs' is a view.
  Readings early;                     // By input, if they were read before the op.
  std::vector<bool> odd_numbers;      // By input: a plain Inf or NaN, which is part of the op and not its data.
  bool has_indices = false;
  bool is_selective = false, is_tame = false, reads_host = false;
  bool takes_only_data = false;  // Beside weights: nothing that has a graph.
  int range = 0;                 // The widest of its inputs' types.
  bool is_needed = true;         // Else it is read only because that is cheap.
  uint32_t unread = 0;           // flag::kUnreadInputs and flag::kUnreadResult.
};

struct OpenNode {
  const void* node = nullptr;
  Readings inputs{};
  const void* memory = nullptr;  // Of its first input, which a view or a sum hands on as it is.
  int64_t numbers = 0;
  Ordinal op = 0;  // Known only where a device's ops are read selectively.
  bool is_read = true, are_inputs_read = true;
};

// From a node whose result for it is not read, to the next node.
using UnreadEdges = std::vector<std::pair<const void*, const void*>>;

// A node's result that goes to a leaf and may be unusual, so that a large one is not read a second time when it
// arrives.
struct HandedOn {
  const c10::TensorImpl* tensor = nullptr;
  uint32_t version = 0;
  Reading reading{};
};

// The magnitudes of nodes' results on the host, so that a gradient is not read again when it arrives.
class RecentMagnitudes {
 public:
  void note(const c10::TensorImpl* numbers, double magnitude) {
    place_of(numbers) = {compat::storage_of(numbers), numbers->numel_, magnitude};
  }

  // One that several nodes add to is known by the first of them.
  Reading magnitude_of(const c10::TensorImpl* numbers) {
    const Known known = std::exchange(place_of(numbers), {});
    const bool is_known = known.memory == compat::storage_of(numbers) && known.count == numbers->numel_;
    return is_known ? Reading(known.magnitude, 0) : read_magnitude(numbers);
  }

 private:
  struct Known {
    const void* memory = nullptr;
    int64_t count = 0;
    double magnitude = 0;
  };
  static constexpr size_t kPlaces = 509;

  Known& place_of(const c10::TensorImpl* numbers) {
    return known_[reinterpret_cast<uintptr_t>(compat::storage_of(numbers)) % kPlaces];
  }

  std::array<Known, kPlaces> known_{};
};

// On one thread.
struct InProgress {
  OpenOp op;
  std::vector<OpenNode> nodes;
  OpenNode ended_node;
  RecentMagnitudes recent;
  int unread_ops_in_a_row = 0;
  uint64_t backward = 0;                                // The one that the next three are of.
  std::unordered_map<const void*, HandedOn> to_leaves;  // By the leaf's node.
  UnreadEdges unread_edges;                             // Since the last reading in backward.
  std::unordered_set<const void*> inner_nodes;          // Their inputs come from another node of the same op.
};

inline InProgress& in_progress() {
  std::shared_ptr<InProgress>& own = this_thread().values;
  if (!own) own = std::make_shared<InProgress>();
  return *own;
}

// forward.cpp. The op is the thread's current one.
void begin_op(ThreadState& thread, const at::RecordFunction& record, Tameness tameness);
uint32_t choose_readings(const ThreadState& thread, const at::RecordFunction& record,
                         Tameness tameness);  // Gives OpenOp::unread.
void end_op(ThreadState& thread, const at::RecordFunction& record, Ordinal op);

// gradients.cpp
void begin_backward(std::span<c10::TensorImpl* const> losses, Ordinal call);
void begin_node(const compat::Node& node, compat::Gradients gradients);
void end_node();
void note_results(InProgress& own, const torch::autograd::edge_list& edges,
                  const torch::autograd::variable_list& gradients);
// Under the lock. The last whose derivative made a NaN or Inf in the backward `call`; 0 if none is known to have.
Ordinal op_that_spoiled(Session& session, Ordinal call);

// arrivals.cpp
void note_arrival(const compat::Node& node, const c10::TensorImpl* gradient, Operand parameter, Ordinal event);
void note_compiled_arrival(const c10::TensorImpl* gradient, Operand parameter, Ordinal event);
void look_for_placeholders(std::span<c10::TensorImpl* const> held);  // After a step.

// weights.cpp
void read_stepped_weights(uint32_t optimizer, Ordinal step, Tensors held, Tensors in_engine);
// For a doubt that came from a device after the last step.
void read_doubted_weights();

// moves.cpp. Whether they have moved since they were last given to it.
struct SteppedWeight {
  const c10::TensorImpl *numbers, *gradient;  // Only until they are read.
  Operand parameter;
};
void read_moves(Ordinal step, std::vector<SteppedWeight> weights);

// exchange.cpp
void exchange();  // Sends what is held, and tells what has arrived.
void exchange_if_full();
void take_in();
void before_op(const c10::FunctionSchema& schema, const at::RecordFunction& record);
void after_op();
void before_unseen_writes(const at::RecordFunction& record);  // A custom kernel may write to any of its inputs.
void before_unseen_writes(compat::Gradients gradients);
// Before writes that no callback may see. Also before compiled code, whose CUDA graphs are recorded anew if other
// tensors are alive than the last time.
void release_held();
void end_backward(bool has_failed);
void finish();  // Waits a bounded time for what is still on its way.

}  // namespace gradblame::runtime::values
