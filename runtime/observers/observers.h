// The entry points of the observers, for recorder.cpp and for each other.
#pragma once

#include <span>
#include <vector>

#include "runtime/core/session.h"
#include "runtime/core/symbol_patch.h"
#include "runtime/observers/thread_state.h"
#include "runtime/observers/torch_compat.h"

namespace gradblame::runtime {

// recorder.cpp. Not under the lock.
void unregister_callback();

// ops.cpp
void begin_record(const at::RecordFunction& record);
void end_record(const at::RecordFunction& record);
void record_data_alias(const c10::TensorImpl* source, const c10::TensorImpl* alias);
void record_blob(const void* memory, const c10::TensorImpl* made);
uint32_t context_flags(const ThreadState& thread);

// backward.cpp
void begin_node(ThreadState& thread, const compat::Node& node, compat::Gradients gradients, const void* observer);
void end_node(ThreadState& thread, const void* observer, bool has_failed);
bool is_node_wanted_when_light(const compat::Node* node);
void record_failed_node(const compat::Node& failed);

// engine.cpp
std::unique_ptr<at::ObserverContext> begin_node_record(const at::RecordFunction& record);
void end_node_record(const at::RecordFunction& record, const at::ObserverContext* context);
std::vector<SymbolPatch> engine_patches();

// saved_reads.cpp
void check_recomputed_input(Session& session, const c10::TensorImpl* tensor, Ordinal saved_by);
std::vector<SymbolPatch> saved_read_patches();

// switches.cpp
StackId grad_off_site(const ThreadState& thread);
std::vector<SymbolPatch> switch_patches();

// distributed/
void record_collective(Session& session, const c10::FunctionSchema& schema, const at::RecordFunction& record);
void emit_collective(Session& session, Event& event, std::span<const c10::TensorImpl* const> sent,
                     std::span<const c10::TensorImpl* const> received);
std::vector<SymbolPatch> reducer_patches();

inline bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

// False inside ops, built-in nodes and tracing, where what torch does is its own business.
inline bool at_top_level() {
  const ThreadState& thread = this_thread();
  return recording() && !thread.muted && thread.op_record == nullptr && !compat::is_tracing();
}

}  // namespace gradblame::runtime
