#include "analyzer/model/process_builder.h"

#include <algorithm>

#include "analyzer/lore/ops.h"

namespace gradblame {

void ProcessBuilder::build(Process& process) {
  ProcessBuilder builder(process);
  process.trace.visit_landmarks([&](Ordinal ordinal, const Event& event) { builder.add(ordinal, event); },
                                [&](const trace::Tallies& tallies) { builder.resume_after_gap(tallies); });
  builder.finish();
}

void ProcessBuilder::add(Ordinal ordinal, const Event& event) {
  ordinal_ = ordinal;
  if (event.follows_device()) ++readings_and_waits_;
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
      return add_remark(event);
  }
}

void ProcessBuilder::resume_after_gap(const trace::Tallies& tallies) {
  process_.has_gaps = true;
  while (in_backward()) close_backward(open_backwards_.back());
  open_reductions_.clear();
  for (Progress& progress : progress_) progress.unreduced_in = kNone;
  for (const auto& [lane, count] : tallies) {
    if (lane.first == Kind::BackwardBegin) process_.backward_count = count;
    if (lane.first == Kind::Collective) collective_counts_[lane.second] = count;
    if (lane.first == Kind::Step) process_.optimizers[lane.second].steps = count;
    if (lane.first == Kind::Step)
      process_.step_count = std::max(process_.step_count, steps_before_[lane.second] + count);
  }
}

void ProcessBuilder::finish() {
  finish_groups();
  process_.work = process_.trace.end() - readings_and_waits_;
  process_.hides_training = std::ranges::any_of(process_.unobserved, [](const auto& each) {
    const bool adapter_failed = each.first.starts_with("DeepSpeed (");
    return each.first == "deepspeed" || adapter_failed || each.first.starts_with(trace::kEarlier);
  });
  close_non_finite();
  note_told_values();
  // It never came back from destroying its groups, so nothing caught the exception.
  if (is_unwinding_ && !process_.exited) process_.failures.back().uncaught = true;
  while (in_backward()) close_backward(open_backwards_.back());
  for (const auto& [reducer, open] : open_reductions_) process_.reductions[open.index].marked = intern(open.marked);
  if (process_.step_count == 0) number_backwards_as_steps();
  place_resumes();
  finish_histories();
}

// A gradient that goes into a loss, as a penalty's does, is part of the step of that loss.
void ProcessBuilder::number_backwards_as_steps() {
  const auto only_returns = [](const Backward& each) { return (each.flags & flag::kReturnsGrads) != 0; };
  const bool none_accumulates = std::ranges::all_of(process_.backwards, only_returns);
  uint64_t step = 1;
  for (Backward& backward : process_.backwards) {
    backward.step = step;
    step += none_accumulates || !only_returns(backward) ? 1 : 0;
  }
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
  progress_.emplace_back();
  return entry->second;
}

ParameterList ProcessBuilder::declare_all(const std::vector<Operand>& operands, uint8_t required_flags) {
  ParameterList found;
  for (const Operand& operand : operands) {
    if ((operand.flags & required_flags) != required_flags || operand.id == 0) continue;
    const Meaning& meaning = declare(operand.id);
    found.insert(found.end(), meaning.parameters.begin(), meaning.parameters.end());
  }
  return found;
}

void ProcessBuilder::add_remark(const Event& event) {
  if (event.kind == Kind::Failure)
    process_.failures.push_back({ordinal_, event.stack, text(event.name), event.has(flag::kUncaught),
                                 event.value == static_cast<uint64_t>(trace::FailureScope::Thread)});
  if (event.kind == Kind::Failure) is_unwinding_ = event.value == static_cast<uint64_t>(trace::FailureScope::Unwinding);
  if (event.kind == Kind::Members)
    members_[std::to_string(worlds_) + "/" + std::string(text(event.name))] = event.value;
  if (event.kind == Kind::OldGraphs) process_.old_graphs.push_back({process_.step_count + 1, event.value});
  if (event.kind == Kind::Schedule && process_.optimizers.contains(event.subject))
    process_.optimizers[event.subject].scheduled_at = event.stack;
  if (event.kind == Kind::Left) process_.left_world = std::to_string(worlds_) + "/";
  if (event.kind == Kind::Exit) {
    process_.exited = true;
    process_.exit_status = static_cast<uint8_t>(event.value);
  }
  if (event.kind == Kind::Unobserved && text(event.name).starts_with(trace::kValuesOn)) {
    process_.unread_device = text(event.name).substr(trace::kValuesOn.size());
  } else if (event.kind == Kind::Unobserved) {
    process_.unobserved.try_emplace(text(event.name), event.stack);
  }
  if (event.kind == Kind::Synchronized) process_.last_synchronized = ordinal_;
  if (event.kind == Kind::Label) process_.labels.push_back(ordinal_);
  if (event.kind == Kind::Op && event.has(flag::kFailed)) process_.last_failed_op = ordinal_;
  if (event.kind == Kind::Op && ops::has(text(event.name), ops::UpdatesScale)) ++process_.scaler_updates;
}

}  // namespace gradblame
