// In a few steps, sketches what two runs are compared by: the weights, the data, each op, the gradients, the update.
// Unless they are given the session, these take its lock themselves, and read outside it.
#pragma once

#include <atomic>

#include "runtime/observers/thread_state.h"
#include "runtime/observers/torch_compat.h"
#include "runtime/steps.h"

namespace gradblame::runtime::snapshots {

inline std::atomic<bool> follows_values{false};  // The next step is one of them.
inline bool are_values_followed() { return follows_values.load(std::memory_order_relaxed); }

// schedule.cpp
void follow_schedule(Session& session);
void end_backward(Session& session);
bool is_step_taken();  // The one that an optimizer makes now.
bool wants_ops(Session& session);
bool sketches_ops(Session& session);

// updates.cpp
void note_frozen(Tensors parameters);
void before_update(const Update& update);
void after_update(const Update& update);
void end_step(const FinishedStep& step, Ordinal event);

// forward.cpp. The op is the thread's current one.
void before_op(const ThreadState& thread, const at::RecordFunction& record);
void after_op(const ThreadState& thread, const at::RecordFunction& record, Ordinal op);
void note_region(Tensors arguments, Tensors results, Ordinal region);
void begin_backward(const std::vector<Operand>& roots);

// derivatives.cpp
void note_derivatives(const torch::autograd::edge_list& edges, const torch::autograd::variable_list& gradients);

}  // namespace gradblame::runtime::snapshots
