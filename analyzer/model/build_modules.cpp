// Modules, their members, and what FSDP puts in their place.
#include <algorithm>
#include <utility>

#include "analyzer/model/process_builder.h"

namespace gradblame {

void ProcessBuilder::note_creation(const Event& event) {
  constexpr size_t kMostRemembered = 1U << 16;
  if (event.inputs.empty() || !event.inputs[0].has(Operand::kRequiresGrad)) return;
  if (created_at_.size() < kMostRemembered) created_at_.try_emplace(event.inputs[0].id, event.stack);
  const Code& code = process_.code;
  if (code.call(event.stack).is(FrameRole::NewParameter) && code.location(event.stack) == code.caller(event.stack)) {
    declare(event.inputs[0].id);
  }
}

// FSDP1's views of a flat parameter get gradients even where the parameter that they stand for is frozen.
void ProcessBuilder::note_flat_switch(const Event& event) {
  const Meaning* meaning = process_.meaning_of_first_input(event);
  if (meaning == nullptr || meaning->role != Meaning::Role::Shard || !event.inputs[0].has(Operand::kRequiresGrad) ||
      process_.code.is_inside(event.stack, FrameRole::Fsdp))
    return;
  for (const ParameterId id : meaning->parameters) state_.progress[id].frozen_in_flat_parameter = false;
}

void ProcessBuilder::add_module(const Event& event) {
  process_.modules[event.subject].type = text(event.name);
  process_.modules[event.subject].built_at = event.stack;
}

void ProcessBuilder::add_member(const Event& event) {
  auto& members = process_.modules[event.subject].members;
  const auto [slot, is_new] = slots_.try_emplace({event.subject, event.name}, members.size());
  if (!is_new) {
    members[slot->second].current = false;
    members[slot->second].replaced_at = event.stack;
  }
  if (event.kind != Kind::Child && (event.inputs.empty() || declare(event.inputs[0].id).parameters.empty())) {
    slots_.erase(slot);
    return;
  }
  slot->second = members.size();
  if (event.kind == Kind::Child) {
    members.push_back({text(event.name), static_cast<ModuleId>(event.value), true});
    return;
  }
  const ParameterId id = declare(event.inputs[0].id).parameters[0];
  members.push_back({text(event.name), id, false});
  Parameter& parameter = process_.parameters[id];
  if (parameter.module != 0) return;
  parameter.module = event.subject;
  parameter.shape = text(event.value);
  parameter.is_buffer = event.kind == Kind::Buffer;
  if (event.stack != 0) parameter.declared_at = event.stack;
}

void ProcessBuilder::add_wrap(const Event& event) {
  Wrap wrap{.ordinal = state_.ordinal,
            .stack = event.stack,
            .kind = text(event.name),
            .wrapper = event.subject,
            .module = static_cast<ModuleId>(event.value),
            .parameters = declare_all(event.inputs)};
  wrap.buffers = declare_all(event.outputs);
  for (const Operand& operand : event.inputs) {
    const ParameterList& meant = declare(operand.id).parameters;
    if (!operand.has(Operand::kRequiresGrad)) wrap.frozen.insert(wrap.frozen.end(), meant.begin(), meant.end());
  }
  for (const ParameterId id : wrap.frozen) state_.progress[id].frozen_in_flat_parameter = wrap.kind == kFsdp1;
  if (wrap.wrapper != 0) process_.modules[wrap.wrapper].is_wrapper = true;
  if (wrap.wrapper != 0 || wrap.kind == kDdp) {  // A C++ program has a reducer and no wrapper.
    for (const ParameterId id : wrap.parameters)
      process_.parameters[id].wrap = static_cast<uint32_t>(process_.wraps.size());
  }
  process_.wraps.push_back(std::move(wrap));
}

void ProcessBuilder::add_unit(const Event& event) {
  Unit& unit = process_.units[event.subject] = {text(event.name), static_cast<ModuleId>(event.value), event.stack,
                                                declare_all(event.inputs)};
  for (const ParameterId id : unit.parameters) {
    process_.parameters[id].is_sharded = true;
    process_.parameters[id].is_under_fsdp2 = unit.kind == kFsdp2;
  }
}

// Stand-ins that last only a step are ValueGraph's business.
void ProcessBuilder::add_stand_in(const Event& event) {
  process_.has_replicas = process_.has_replicas || process_.units.empty();
  if (event.inputs.empty() || !event.inputs[0].has(Operand::kLasting)) return;
  const bool is_shard = event.value == static_cast<uint64_t>(trace::StandInRole::Shard);
  ParameterList parameters = declare_all(event.outputs);
  if (parameters.empty()) return;
  if (is_shard && process_.parameters[parameters[0]].is_under_fsdp2)
    state_.progress[parameters[0]].shard = event.inputs[0].id;
  process_.meanings[event.inputs[0].id] = {std::move(parameters),
                                           is_shard ? Meaning::Role::Shard : Meaning::Role::Gathered};
}

}  // namespace gradblame
