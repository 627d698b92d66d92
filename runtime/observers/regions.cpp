#include "runtime/observers/regions.h"

#include "runtime/core/stacks.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/node_origins.h"
#include "runtime/observers/observers.h"
#include "runtime/observers/writes.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

// Every call reads all its ops, so they lie in two arrays, and not in a thousand blocks of the heap.
struct PackedRegion {
  struct Op {
    Kind kind;
    uint32_t flags;
    StackId stack, grad_off_at;
    trace::StringId name;
    uint32_t inputs, outputs;
  };
  struct Slot {
    uint32_t index;
    uint16_t flags;
  };

  explicit PackedRegion(Region region)
      : result_slots(std::move(region.result_slots)),
        slot_count(region.slot_count),
        may_communicate(region.may_communicate) {
    for (const Event& op : region.ops) {
      ops.push_back({op.kind, op.flags, op.stack, static_cast<StackId>(op.value), op.name,
                     static_cast<uint32_t>(op.inputs.size()), static_cast<uint32_t>(op.outputs.size())});
      for (const auto* side : {&op.inputs, &op.outputs}) {
        for (const Operand& each : *side) operands.push_back({static_cast<uint32_t>(each.id), each.flags});
      }
      if (!op.inputs.empty() && op.inputs[0].has(Operand::kWritten)) first_writes.emplace(op.inputs[0].id, ops.back());
    }
  }

  std::vector<Op> ops;
  std::vector<Slot> operands;
  std::unordered_map<size_t, Op> first_writes;  // By slot.
  std::vector<uint32_t> result_slots;
  uint32_t slot_count;
  bool may_communicate;
};

struct Regions {
  std::map<std::pair<uint64_t, StackId>, PackedRegion> by_call_site;
};

struct OpenRegion {
  uint64_t session = 0;
  StackId stack = 0;
  const PackedRegion* region = nullptr;
  std::vector<uint32_t> versions{};
  std::vector<Operand> slots{};
  Event event{};
};

thread_local OpenRegion open_region;

void note_writes(Session& session, const PackedRegion& region, Tensors arguments) {
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    if (compat::version_of(arguments[slot]) == open_region.versions[slot]) continue;
    const Operand written = session.table<Identities>().describe(arguments[slot]);
    const auto writer = region.first_writes.find(slot);
    const bool is_known = writer != region.first_writes.end();
    if (written.has(Operand::kGradient)) continue;
    session.table<Writes>().add(session, arguments[slot],
                                {.stack = is_known ? writer->second.stack : open_region.stack,
                                 .op = is_known ? writer->second.name : session.intern("compiled code"),
                                 .tensor = written});
  }
}

void emit_ops(Session& session, const PackedRegion& region, Tensors arguments) {
  auto& identities = session.table<Identities>();
  const ThreadState& thread = this_thread(session);
  std::vector<Operand>& slots = open_region.slots;
  slots.assign(std::max<size_t>(region.slot_count, arguments.size()), {});
  for (size_t slot = 0; slot < arguments.size() && !region.ops.empty(); ++slot) {
    if (arguments[slot] != nullptr) slots[slot] = identities.read(session, arguments[slot]);
  }
  const uint32_t context = (context_flags(thread) & ~flag::kGradOff) | flag::kCompiled;
  auto next = region.operands.begin();
  const auto fill = [&](std::vector<Operand>& operands, uint32_t count) {
    operands.clear();
    for (const auto end = next + count; next != end; ++next) {
      Operand& slot = slots[next->index];
      if (slot.id == 0) slot.id = identities.new_id();
      operands.push_back(
          {slot.id, static_cast<uint16_t>(next->flags | (slot.flags & (Operand::kLasting | Operand::kGradient)))});
    }
  };
  Event& event = open_region.event;
  for (const PackedRegion::Op& op : region.ops) {
    event.kind = op.kind;
    event.flags = op.flags | context;
    event.stack = op.stack;
    event.name = op.name;
    event.value = event.has(flag::kGradOff) && op.grad_off_at == 0 ? grad_off_site(thread) : op.grad_off_at;
    fill(event.inputs, op.inputs);
    fill(event.outputs, op.outputs);
    session.emit(event);
  }
}

}  // namespace

RegionCall begin_region(uint64_t graph, Tensors arguments) {
  values::release_held();
  ThreadState& thread = this_thread();
  if (Light::skips_ops() || !at_top_level() || thread.recompute_depth > 0 ||
      (in_backward() && !c10::GradMode::is_enabled()))
    return RegionCall::NotRecorded;
  const auto is_trained = [](const c10::TensorImpl* each) { return each != nullptr && compat::requires_grad(each); };
  thread.recorded = thread.recorded || std::ranges::any_of(arguments, is_trained);
  if (!thread.recorded) return RegionCall::NotRecorded;
  RegionCall call = RegionCall::NotRecorded;
  with_session([&](Session& session) {
    open_region.session = session.serial();
    open_region.stack = current_stack(session);
    const auto& known = session.table<Regions>().by_call_site;
    const auto region = known.find({graph, open_region.stack});
    call = region != known.end() ? RegionCall::Begun : RegionCall::Unknown;
    if (region == known.end()) return;
    session.table<NodeOrigins>().start_thread();
    open_region.region = &region->second;
    open_region.versions.clear();
    for (const c10::TensorImpl* argument : arguments) open_region.versions.push_back(compat::version_of(argument));
    // As inside an op, where only collectives are seen.
    thread.op_record = &open_region;
    thread.op_info = nullptr;
    thread.muted = !region->second.may_communicate;
  });
  return call;
}

void define_region(uint64_t graph, Region region) {
  with_session([&](Session& session) {
    session.table<Regions>().by_call_site.try_emplace({graph, open_region.stack}, std::move(region));
  });
}

void end_region(Tensors arguments, Tensors results, bool has_returned) {
  ThreadState& thread = this_thread();
  thread.op_record = nullptr;
  thread.muted = false;
  Ordinal ended = 0;
  with_session([&](Session& session) {
    if (session.serial() != open_region.session) return;
    const PackedRegion& region = *open_region.region;
    if (has_returned) emit_ops(session, region, arguments);
    note_writes(session, region, arguments);
    for (size_t index = 0; index < std::min(results.size(), region.result_slots.size()); ++index) {
      const uint32_t slot = region.result_slots[index];
      if (results[index] != nullptr && slot < open_region.slots.size() && open_region.slots[slot].id != 0 &&
          std::ranges::find(arguments, results[index]) == arguments.end())
        session.table<Identities>().give_id(results[index], open_region.slots[slot].id);
    }
    ended = session.emit({.kind = Kind::Function,
                          .flags = context_flags(thread) | flag::kCompiled | (has_returned ? 0 : flag::kFailed),
                          .stack = open_region.stack,
                          .name = session.intern("compiled region"),
                          .subject = has_returned ? static_cast<uint32_t>(region.ops.size()) : 0});
    session.table<NodeOrigins>().claim_new_nodes(ended);
  });
  if (snapshots::are_values_followed() && has_returned && ended != 0) snapshots::note_region(arguments, results, ended);
}

}  // namespace gradblame::runtime
