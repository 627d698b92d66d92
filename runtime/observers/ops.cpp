// Records top-level ops and custom Functions, and hands collectives on at any depth.
#include <pthread.h>

#include <array>
#include <bit>
#include <exception>
#include <memory>

#include "runtime/core/stacks.h"
#include "runtime/ledger/audits.h"
#include "runtime/ledger/ledger.h"
#include "runtime/observers/blobs.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/node_origins.h"
#include "runtime/observers/observers.h"
#include "runtime/observers/regions.h"
#include "runtime/observers/replicas.h"
#include "runtime/observers/writes.h"
#include "runtime/recorder.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {

struct OpInfo {
  static constexpr size_t kMostArguments = 64;  // One bit for each.

  std::string name;
  trace::StringId name_id = 0;
  uint64_t written_arguments = 0;
  bool sets_data = false;
  bool is_landmark = false;
  bool zeroes = false;
  bool computes_values = false;
  values::Tameness tameness = values::Tameness::Never;

  bool writes(size_t argument) const { return argument < kMostArguments && ((written_arguments >> argument) & 1) != 0; }
};

namespace {

class OpTable {
 public:
  const OpInfo& info(Session& session, const c10::FunctionSchema& schema) {
    std::unique_ptr<OpInfo>& known = infos_[&schema];
    if (!known) known = std::make_unique<OpInfo>();
    // The name is compared because a library may unregister an operator and another take its address.
    if (known->name != schema.name()) *known = describe(session, schema);
    return *known;
  }

 private:
  // Not a view, a change of shape, fresh memory or a running collective. `to` and `reshape` may copy.
  static bool computes_values(const c10::FunctionSchema& schema) {
    const std::string_view name = schema.name();
    const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
    const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    const bool may_copy = has("::to") || has("::reshape") || has("::contiguous") || has("::flatten");
    return (alias == nullptr || alias->isWrite() || may_copy) && !has("empty") && !has("c10d") && !has("resize") &&
           name != "aten::set_" && !compat::has_tag(schema, at::Tag::inplace_view);
  }

  static OpInfo describe(Session& session, const c10::FunctionSchema& schema) {
    const std::string& name = schema.name();
    OpInfo info{.name = name,
                .name_id = session.intern(name),
                .sets_data = name == "aten::_has_compatible_shallow_copy_type",  // All that `x.data = y` dispatches.
                .is_landmark = name == "aten::_amp_update_scale_",
                .zeroes = name == "aten::zero_" || name == "aten::_foreach_zero_"};
    info.computes_values = computes_values(schema);
    info.tameness = values::tameness_of(name);
    if (compat::only_describes(schema)) return info;
    for (size_t index = 0; index < std::min(schema.arguments().size(), OpInfo::kMostArguments); ++index) {
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      if (alias != nullptr && alias->isWrite()) info.written_arguments |= 1ULL << index;
    }
    return info;
  }

  ska::flat_hash_map<const c10::FunctionSchema*, std::unique_ptr<OpInfo>> infos_;
};

struct CompiledRegions {
  bool reported = false;
};

template <class Test>
bool any_tensor(c10::ArrayRef<const c10::IValue> values, Test test) {
  bool found = false;
  for (const c10::IValue& value : values) {
    compat::for_each_tensor(value, [&](const c10::TensorImpl* tensor) { found = found || test(tensor); });
  }
  return found;
}

bool is_in_graph(const c10::TensorImpl* tensor) { return compat::node_of(tensor) != nullptr; }

bool is_backend_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()).find("gloo") != std::string_view::npos;
}

bool starts_training(const at::RecordFunction& record) {
  return any_tensor(record.inputs(), compat::requires_grad) && !is_backend_thread();
}

void reset_event(Event& event, Kind kind, trace::StringId name, StackId stack, const ThreadState& thread) {
  event.kind = kind;
  event.name = name;
  event.stack = stack;
  event.flags = context_flags(thread);
  event.value = event.has(flag::kGradOff) ? grad_off_site(thread) : 0;
  event.other = 0;
  event.inputs.clear();
  event.outputs.clear();
}

// With create_graph a built-in node's formula runs as ops, which no line of the program calls. 0 for any other op.
Ordinal op_being_derived(Session& session, const ThreadState& thread) {
  const auto* node = static_cast<const compat::Node*>(thread.nodes.empty() ? nullptr : thread.nodes.back().node);
  return node != nullptr && compat::is_builtin(*node) ? session.table<NodeOrigins>().op_of(*node) : 0;
}

void add_write(Session& session, const Event& op, const c10::TensorImpl* tensor, Operand operand) {
  if (operand.has(Operand::kGradient)) return;
  session.table<Writes>().add(
      session, tensor, {.stack = op.stack, .op = op.name, .tensor = operand, .flags = op.flags & flag::kInBackward});
}

// For ops that are no part of the value graph (gradient formulas, an optimizer's arithmetic, a recomputation), of
// which only the writes can matter.
void note_writes_only(Session& session, const OpInfo& info, const at::RecordFunction& record, const Event& op) {
  const auto arguments = record.inputs();
  const size_t end = std::min<size_t>(arguments.size(), std::bit_width(info.written_arguments));
  for (size_t index = 0; index < end; ++index) {
    if (!info.writes(index)) continue;
    compat::for_each_tensor(arguments[index], [&](const c10::TensorImpl* tensor) {
      auto& identities = session.table<Identities>();
      add_write(session, op, tensor, identities.find(tensor) != nullptr ? identities.describe(tensor) : Operand{});
    });
  }
}

// The same op out of place then gives that type too. A plain number decides no type.
bool have_one_type(const std::vector<const c10::TensorImpl*>& inputs) {
  return std::ranges::all_of(inputs, [&](const c10::TensorImpl* each) {
    return each->is_wrapped_number_ || each->dtype() == inputs[0]->dtype();
  });
}

void read_inputs(Session& session, ThreadState& thread, const OpInfo& info, const at::RecordFunction& record) {
  auto& identities = session.table<Identities>();
  thread.op_inputs.clear();
  thread.op_inference.clear();
  const auto arguments = record.inputs();
  for (const c10::IValue& argument : arguments) {
    const auto index = static_cast<size_t>(&argument - arguments.data());
    const bool written = info.writes(index);
    compat::for_each_tensor(argument, [&](const c10::TensorImpl* tensor) {
      if (thread.op_inputs.empty()) thread.op_memory = compat::storage_of(tensor);
      thread.op_inputs.push_back(tensor);
      thread.op.inputs.push_back(identities.read(session, tensor));
      if (!compat::counter_of(tensor)) {
        thread.op_inference.resize(thread.op_inputs.size());
        thread.op_inference.back() = true;
      }
      if (written) thread.op.inputs.back().flags |= Operand::kWritten;
      if (thread.op.inputs.back().has(Operand::kGradient)) session.table<Habits>().note_line(thread.op.stack);
    });
  }
  if (info.sets_data && thread.op_inputs.size() == 2) {
    session.table<Writes>().add_rebinding(session, thread.op_inputs[0], thread.op_inputs[1],
                                          {.stack = thread.op.stack,
                                           .op = thread.op.name,
                                           .tensor = thread.op.inputs[0],
                                           .flags = thread.op.flags & flag::kInBackward});
  }
  if (info.written_arguments == 0) return;
  if (have_one_type(thread.op_inputs)) thread.op.flags |= flag::kOneType;
  note_writes_only(session, info, record, thread.op);
}

void begin_op(Session& session, const c10::FunctionSchema& schema, const at::RecordFunction& record) {
  ThreadState& thread = this_thread(session);
  const OpInfo& info = session.table<OpTable>().info(session, schema);
  const bool recomputing = thread.recompute_depth > 0;
  if (recomputing) {
    any_tensor(record.inputs(), [&](const c10::TensorImpl* tensor) {
      check_recomputed_input(session, tensor, thread.recomputing_for);
      return false;
    });
  }
  const bool computes_gradients = recomputing || (in_backward() && !c10::GradMode::is_enabled());
  if (computes_gradients && info.written_arguments == 0) return;
  const StackId stack = current_stack(session);
  reset_event(thread.op, Kind::Op, info.name_id, stack, thread);
  const StackTraits traits = session.table<Stacks>().traits(stack);
  // An engine moves weights and gradients between its buffers, and leaves their values as they were.
  if (traits.in_engine && thread.functions.empty() && !any_tensor(record.inputs(), is_in_graph)) return;
  if (traits.in_engine && (info.sets_data || computes_gradients)) return;
  if (computes_gradients || (thread.op.has(flag::kGradOff) && !info.zeroes && traits.in_optimizer)) {
    note_writes_only(session, info, record, thread.op);
    return;
  }
  if (thread.functions.empty()) session.table<NodeOrigins>().start_thread();  // Else its node would be passed over.
  read_inputs(session, thread, info, record);
  thread.op_info = &info;
  thread.op_computes_values = info.computes_values;
  thread.op_tameness = info.tameness;
  thread.op_exceptions = std::uncaught_exceptions();
}

void mark_as_failed(ThreadState& thread) {
  thread.op.flags |= flag::kFailed | flag::kLandmark;
  for (size_t index = 0; index < thread.op_inference.size(); ++index)
    thread.op.inputs[index].flags |= thread.op_inference[index] ? Operand::kInference : 0;
}

bool reads_values_of_op(const ThreadState& thread) {
  return thread.op_info != nullptr && thread.op_computes_values && values::may_check_ops();
}

Ordinal end_op(Session& session, const at::RecordFunction& record) {
  ThreadState& thread = this_thread(session);
  if (thread.op_info == nullptr) return 0;
  auto& identities = session.table<Identities>();
  for (const c10::IValue& result : record.outputs()) {
    compat::for_each_tensor(result, [&](const c10::TensorImpl* tensor) {
      const bool is_input = std::ranges::find(thread.op_inputs, tensor) != thread.op_inputs.end();
      const compat::Node* node = compat::node_of(tensor);
      if (is_input && node != nullptr) identities.entry(tensor).had_node = true;
      if (node != nullptr && NodeOrigins::is_unnumbered(*node) && (!is_input || thread.op_info->written_arguments != 0))
        session.table<NodeOrigins>().claim_unnumbered(*node, session.writer().next_ordinal());
      Operand output = is_input ? identities.describe(tensor) : identities.create(tensor);
      if (!thread.op_inputs.empty() && thread.op_memory != nullptr && compat::storage_of(tensor) == thread.op_memory) {
        output.flags |= Operand::kAlias;
      }
      thread.op.outputs.push_back(output);
      if (RecentResults::are_wanted) session.table<RecentResults>().add(tensor, output);
    });
  }
  if (thread.op_info->is_landmark) thread.op.flags |= flag::kLandmark;
  if (record.outputs().empty() && std::uncaught_exceptions() > thread.op_exceptions) mark_as_failed(thread);
  const bool reads_values = reads_values_of_op(thread);
  if (reads_values) thread.op.flags |= values::choose_readings(thread, record, thread.op_tameness);
  thread.op.other = session.back_to(op_being_derived(session, thread));
  const Ordinal ordinal = session.emit(thread.op);
  session.table<NodeOrigins>().claim_new_nodes(ordinal, !reads_values || thread.op.has(flag::kUnreadInputs));
  return ordinal;
}

void begin_function(Session& session, const at::RecordFunction& record) {
  ThreadState& thread = this_thread(session);
  ThreadState::OpenFunction function{&record, {}, 0, at::sequence_number::peek(), c10::GradMode::is_enabled()};
  reset_event(function.event, Kind::Function, session.intern(record.name()), current_stack(session), thread);
  for (const c10::IValue& argument : record.inputs()) {
    compat::for_each_tensor(argument, [&](const c10::TensorImpl* tensor) {
      function.event.inputs.push_back(session.table<Identities>().read(session, tensor));
    });
  }
  session.table<NodeOrigins>().start_thread();
  if (session.table<Stacks>().traits(function.event.stack).replicates)
    session.table<Replicas>().note_broadcast(function.sequence);
  function.first = session.writer().next_ordinal();
  thread.functions.push_back(std::move(function));
}

// A Function saves its tensors when it returns, so its node belongs here and not to the first op inside it.
void end_function(Session& session) {
  ThreadState& thread = this_thread(session);
  if (thread.functions.empty()) return;
  ThreadState::OpenFunction& function = thread.functions.back();
  function.event.other = session.back_to(function.first);
  const Ordinal ordinal = session.emit(function.event);
  session.table<NodeOrigins>().claim_new_nodes(ordinal);
  session.table<NodeOrigins>().reassign(function.sequence, ordinal);
}

void begin_scope(ThreadState& thread, const at::RecordFunction& record) {
  if (!at_top_level() || thread.recompute_depth > 0) return;
  const std::string_view name = record.name();
  const bool is_compiled_function = name == "CompiledFunction", is_region = name.starts_with("Torch-Compiled Region");
  if (is_compiled_function || is_region) values::release_held();
  if (record.seqNr() >= 0 && !name.starts_with("autograd::engine::")) {
    values::before_unseen_writes(record);
    if (!thread.recorded) thread.recorded = starts_training(record);
    if (thread.recorded) with_session([&](Session& session) { begin_function(session, record); });
  }
  const bool hides_ops = is_compiled_function || (is_region && !knows_all_regions);
  if (!thread.recorded || !hides_ops) return;
  with_session([](Session& session) {
    if (std::exchange(session.table<CompiledRegions>().reported, true)) return;
    session.emit({.kind = Kind::Unobserved, .stack = current_stack(session), .name = session.intern("compiled")});
  });
}

}  // namespace

uint32_t context_flags(const ThreadState& thread) {
  constexpr c10::DispatchKeySet kAutocast({c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA});
  return (c10::GradMode::is_enabled() ? 0 : flag::kGradOff) | (thread.functions.empty() ? 0 : flag::kInFunction) |
         (in_backward() ? flag::kInBackward : 0) |
         (c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(kAutocast) ? 0 : flag::kAutocast);
}

void begin_record(const at::RecordFunction& record) {
  ThreadState& thread = this_thread();
  const c10::FunctionSchema* schema = compat::schema_of(record);
  if (schema == nullptr) {
    begin_scope(thread, record);
    return;
  }
  const bool is_collective = schema->name().starts_with("c10d::");
  if (is_collective && !compat::is_tracing()) {
    with_session([&](Session& session) { record_collective(session, *schema, record); });
  }
  if (!at_top_level() || schema->name().starts_with("profiler::")) return;
  thread.op_record = &record;
  thread.op_info = nullptr;
  // Only a subclass or a mode can run a collective inside one of torch's own ops.
  thread.muted = schema->name().starts_with("aten::") && !compat::has_dispatch_mode() &&
                 !any_tensor(record.inputs(), compat::is_subclass);
  if (!is_collective && !thread.recorded) thread.recorded = starts_training(record);
  if (!is_collective && thread.recorded) with_session([&](Session& session) { begin_op(session, *schema, record); });
  if (reads_values_of_op(thread)) values::begin_op(thread, record, thread.op_tameness);
  if (ledger::is_auditing() && thread.recorded) ledger::before_op(*schema, record);
  if (snapshots::are_values_followed() && thread.op_info != nullptr) snapshots::before_op(thread, record);
  values::before_op(*schema, record);
}

void end_record(const at::RecordFunction& record) {
  ThreadState& thread = this_thread();
  if (thread.op_record == &record) {
    Ordinal ordinal = 0;
    if (thread.op_info != nullptr) with_session([&](Session& session) { ordinal = end_op(session, record); });
    if (ordinal != 0 && reads_values_of_op(thread)) {
      values::end_op(thread, record, ordinal);
    } else if (thread.values) {
      thread.values->op.inputs.clear();
    }
    if (ledger::is_auditing()) {
      ledger::after_op(record);
      ledger::note_loss_op(record, thread.op, ordinal);
    }
    if (snapshots::are_values_followed() && ordinal != 0) snapshots::after_op(thread, record, ordinal);
    values::after_op();
    thread.op_record = nullptr;
    thread.muted = false;
  } else if (!thread.functions.empty() && thread.functions.back().record == &record) {
    with_session(end_function);
    if (!thread.functions.empty()) thread.functions.pop_back();
    if (thread.functions.empty()) thread.function_grad_off_at = thread.function_grad_off_depth = 0;
  }
}

void record_op_as_failed(Session& session) {
  ThreadState& thread = this_thread(session);
  if (thread.op_record == nullptr || std::exchange(thread.op_info, nullptr) == nullptr) return;
  mark_as_failed(thread);
  session.emit(thread.op);
}

void record_blob(const void* memory, const c10::TensorImpl* made) {
  with_session([&](Session& session) {
    Event event;
    reset_event(event, Kind::Op, session.intern("from_blob"), current_stack(session), this_thread(session));
    if (const std::optional<Operand> source = session.table<RecentResults>().holding(memory)) event.inputs = {*source};
    event.outputs = {session.table<Identities>().create_for_memory(made)};
    session.emit(event);
  });
}

void record_data_alias(const c10::TensorImpl* source, const c10::TensorImpl* alias) {
  with_session([&](Session& session) {
    ThreadState& thread = this_thread(session);
    auto& identities = session.table<Identities>();
    Event event;
    reset_event(event, Kind::Op, session.intern("data"), current_stack(session), thread);
    if (session.table<Stacks>().traits(event.stack).in_engine) return;
    event.inputs = {identities.read(session, source)};
    if (event.inputs[0].has(Operand::kGradient)) session.table<Habits>().note_line(event.stack);
    event.outputs = {identities.create(alias)};
    event.outputs[0].flags |= Operand::kAlias;
    session.emit(event);
  });
}

}  // namespace gradblame::runtime
