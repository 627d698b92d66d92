// In audited steps, sketches each gradient as it arrives, before and after each write, and as the optimizer reads it.
// Unless they are given the session, these take its lock themselves, and read outside it.
#pragma once

#include <atomic>

#include "runtime/core/symbol_patch.h"
#include "runtime/observers/torch_compat.h"
#include "runtime/steps.h"

namespace gradblame::runtime::ledger {

inline std::atomic<bool> has_open_audit{false};
inline bool is_auditing() { return has_open_audit.load(std::memory_order_relaxed); }

// steps.cpp
void note_optimizer(Session& session, uint32_t optimizer);
void begin_backward(Session& session, StackId stack);
void end_backward(Session& session);
void before_update(const Update& update);
void after_update(const Update& update);
void next_step(uint32_t optimizer, Tensors held);  // After the Step event.
void finish();

// gradients.cpp. `leaf` is null for a view of FSDP's flat parameter.
void note_arrival(const c10::TensorImpl* leaf, trace::TensorId parameter, const c10::TensorImpl* gradient);
std::vector<SymbolPatch> patches();

// writes.cpp. For top-level ops.
void before_op(const c10::FunctionSchema& schema, const at::RecordFunction& record);
void after_op(const at::RecordFunction& record);

// losses.cpp
void note_loss_op(const at::RecordFunction& record, const Event& event, Ordinal op);
void note_losses(Tensors losses);
void begin_node(const compat::Node& node, compat::Gradients gradients);
void note_results(const torch::autograd::edge_list& edges, const torch::autograd::variable_list& gradients);

}  // namespace gradblame::runtime::ledger
