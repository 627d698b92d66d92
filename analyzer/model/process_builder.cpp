#include "analyzer/model/process_builder.h"

#include <algorithm>
#include <array>

#include "analyzer/lore/ops.h"
#include "analyzer/model/loop_skipper.h"

namespace gradblame {
namespace {

// When these come again, they change nothing that LoopSkipper does not compare.
bool is_of_ordinary_step(Kind kind) {
  using enum Kind;
  constexpr std::array kKinds = {Op,      RequiresGrad, BackwardBegin,  BackwardEnd, Gradient,     StaleRead,
                                 Step,    Updated,      Collective,     Payload,     Armed,        Marked,
                                 Reduced, UnitState,    UnitOutput,     StandIn,     OldGraphs,    LossValues,
                                 Moves,   Rate,         GradientValues, ValuesLag,   Synchronized, PiledGraphs};
  constexpr uint64_t kBits = [&] {
    uint64_t bits = 0;
    for (const Kind each : kKinds) bits |= trace::bit_of(each);
    return bits;
  }();
  return (kBits & trace::bit_of(kind)) != 0;
}

}  // namespace

void ProcessBuilder::build(Process& process) {
  ProcessBuilder builder(process);
  LoopSkipper skipper(process, builder.state_);
  process.trace.visit_landmarks([&](Ordinal ordinal, const Event& event) { builder.add(ordinal, event); },
                                [&](const trace::Tallies& tallies) { builder.resume_after_gap(tallies); },
                                [&](uint64_t done, uint64_t left) { return skipper.skips(done, left); });
  builder.finish();
}

void ProcessBuilder::add(Ordinal ordinal, const Event& event) {
  state_.ordinal = ordinal;
  if (event.follows_device()) ++state_.readings_and_waits;
  if (!is_of_ordinary_step(event.kind)) ++state_.unusual_events;
  switch (event.kind) {
    case Kind::Gradient:
      return add_gradient(event);
    case Kind::Marked:
      return add_mark(event);
    case Kind::BackwardBegin:
      return begin_backward(event);
    case Kind::BackwardEnd:
      return end_backward(event);
    case Kind::StaleRead:
      return add_stale_read(event);
    case Kind::PiledGraphs:
      return add_pile(event);
    case Kind::RequiresGrad:
      note_flat_switch(event);
      return note_creation(event);
    case Kind::Module:
      return add_module(event);
    case Kind::Child:
    case Kind::Parameter:
    case Kind::Buffer:
      return add_member(event);
    case Kind::Optimizer:
    case Kind::Step:
      return add_optimizer_event(event);
    case Kind::Updated:
      return add_update(event);
    case Kind::LossValues:
      return add_loss_values(event);
    case Kind::GradientValues:
      return add_gradient_values(event);
    case Kind::WeightValues:
      return add_weight_values(event);
    case Kind::Moves:
      return add_moves(event);
    case Kind::Changed:
      return add_change(event);
    case Kind::Rate:
      return process_.optimizers[event.subject].rate.add(static_cast<uint32_t>(event.value));
    case Kind::Resumed:
      own_counts_[{event.subject, event.other + 1}] = event.value + 1;
      return;
    case Kind::Surge:
      return add_surge(event);
    case Kind::ValuesLag:
      process_.values_lag = event.value;
      return;
    case Kind::World:
      return join_world(event);
    case Kind::Group:
      return add_group(event);
    case Kind::Payload:
      return set_payload(event);
    case Kind::Collective:
      return add_collective(event);
    case Kind::Wrap:
      return add_wrap(event);
    case Kind::Reducer:
      return add_reducer(event);
    case Kind::Armed:
      return arm(event);
    case Kind::Reduced:
      return finish_reduction(event);
    case Kind::Unit:
      return add_unit(event);
    case Kind::StandIn:
      return add_stand_in(event);
    default:
      return add_simple_event(event);
  }
}

void ProcessBuilder::resume_after_gap(const trace::Tallies& tallies) {
  process_.has_gaps = true;
  while (in_backward()) close_backward(state_.open_backwards.back());
  state_.open_reductions.clear();
  for (Progress& progress : state_.progress) progress.unreduced_in = kNone;
  for (const auto& [lane, count] : tallies) {
    if (lane.first == Kind::BackwardBegin) process_.backward_count = count;
    if (lane.first == Kind::Collective) state_.collective_counts[lane.second] = count;
    if (lane.first != Kind::Step) continue;
    process_.optimizers[lane.second].steps = count;
    process_.step_count = std::max(process_.step_count, steps_before_[lane.second] + count);
  }
}

void ProcessBuilder::finish() {
  finish_groups();
  process_.work = process_.trace.end() - state_.readings_and_waits;
  process_.hides_training = std::ranges::any_of(process_.unobserved, [](const auto& each) {
    const bool adapter_failed = each.first.starts_with("DeepSpeed (");
    return each.first == "deepspeed" || adapter_failed || each.first.starts_with(trace::kEarlier);
  });
  close_non_finite();
  note_told_values();
  // It never came back from destroying its groups, so nothing caught the exception.
  if (is_unwinding_ && !process_.exited) process_.failures.back().uncaught = true;
  while (in_backward()) close_backward(state_.open_backwards.back());
  for (const auto& [reducer, open] : state_.open_reductions)
    process_.reductions.edit(open.index).marked = intern(open.marked);
  if (process_.step_count == 0) number_backwards_as_steps();
  place_resumes();
  finish_histories();
  // A job may have thousands of processes.
  [](auto&... each) { (each.shrink_to_fit(), ...); }(process_.parameters, process_.backwards, process_.steps,
                                                     process_.reductions, process_.collectives);
}

// A gradient that goes into a loss, as a penalty's does, is part of the step of that loss.
void ProcessBuilder::number_backwards_as_steps() {
  const bool none_accumulates = state_.accumulating_backwards == 0;
  process_.backwards.change_all(
      [&](Backward& each) { each.step = none_accumulates ? each.index + 1 : each.accumulating_before + 1; });
}

ListId ProcessBuilder::intern(const ParameterList& list) {
  if (list.empty()) return 0;
  const auto [entry, is_new] = list_ids_.try_emplace(list, static_cast<ListId>(process_.lists.size()));
  if (is_new) process_.lists.push_back(list);
  return entry->second;
}

// A tensor that an optimizer or a reducer holds is a parameter, whether or not a module owns it.
const Meaning& ProcessBuilder::declare(TensorId tensor) {
  const auto [entry, is_new] = process_.meanings.try_emplace(tensor);
  if (!is_new) return entry->second;
  entry->second.parameters = {static_cast<ParameterId>(process_.parameters.size())};
  const auto created = created_at_.find(tensor);
  process_.parameters.push_back({.tensor = tensor,
                                 .declared_at = created != created_at_.end() ? created->second : 0,
                                 .declared_after_optimizers = process_.optimizers.size(),
                                 .declared_after_steps = process_.step_count});
  state_.progress.emplace_back();
  return entry->second;
}

ParameterList ProcessBuilder::declare_all(const std::vector<Operand>& operands) {
  ParameterList found;
  for (const Operand& operand : operands) {
    if (operand.id == 0) continue;
    const Meaning& meaning = declare(operand.id);
    found.insert(found.end(), meaning.parameters.begin(), meaning.parameters.end());
  }
  return found;
}

// The events that change only a field or two.
void ProcessBuilder::add_simple_event(const Event& event) {
  switch (event.kind) {
    case Kind::Op:
      if (event.has(flag::kFailed)) process_.last_failed_op = state_.ordinal;
      if (ops::has(text(event.name), ops::UpdatesScale)) ++process_.scaler_updates;
      break;
    case Kind::Failure:
      process_.failures.push_back({state_.ordinal, event.stack, text(event.name), event.has(flag::kUncaught),
                                   event.value == static_cast<uint64_t>(trace::FailureScope::Thread)});
      is_unwinding_ = event.value == static_cast<uint64_t>(trace::FailureScope::Unwinding);
      break;
    case Kind::Members:
      members_[world_prefix() + std::string(text(event.name))] = event.value;
      break;
    case Kind::Left:
      process_.left_world = world_prefix();
      break;
    case Kind::OldGraphs:
      process_.old_graphs.push_back({process_.step_count + 1, event.value});
      break;
    case Kind::Schedule:
      if (process_.optimizers.contains(event.subject)) process_.optimizers[event.subject].scheduled_at = event.stack;
      break;
    case Kind::Exit:
      process_.exited = true;
      process_.exit_status = static_cast<uint8_t>(event.value);
      break;
    case Kind::Unobserved:
      if (const std::string_view what = text(event.name); what.starts_with(trace::kValuesOn)) {
        process_.unread_device = what.substr(trace::kValuesOn.size());
      } else {
        process_.unobserved.try_emplace(what, event.stack);
      }
      break;
    case Kind::Synchronized:
      process_.last_synchronized = state_.ordinal;
      break;
    case Kind::Label:
      process_.labels.push_back(state_.ordinal);
      break;
    default:
      break;
  }
}

}  // namespace gradblame
