// Backwards, the gradients that they give, and optimizer steps.
#include <algorithm>
#include <utility>

#include "analyzer/model/process_builder.h"

namespace gradblame {
namespace {

constexpr size_t kMaxStaleReads = 256;
constexpr size_t kMaxOpenBackwards = 256;

}  // namespace

// Threads may be in backward at once. Device threads have no lane of their own, and serve the newest backward.
ProcessBuilder::OpenBackward* ProcessBuilder::open_backward(uint64_t lane) {
  const auto found = std::ranges::find(state_.open_backwards, lane, &OpenBackward::lane);
  return found != state_.open_backwards.end() ? &*found
         : state_.open_backwards.empty()      ? nullptr
                                              : &state_.open_backwards.back();
}

void ProcessBuilder::begin_backward(const Event& event) {
  if (event.has(flag::kInBackward)) return;
  if (const OpenBackward* stale = open_backward(event.other);
      stale != nullptr && (stale->lane == event.other || state_.open_backwards.size() == kMaxOpenBackwards)) {
    close_backward(*stale);
  }
  OpenBackward& open = state_.open_backwards.emplace_back(
      OpenBackward{.lane = event.other, .index = static_cast<uint32_t>(process_.backwards.size())});
  ++process_.backward_count;
  process_.backwards.push_back(
      {.begin = state_.ordinal,
       .stack = event.stack,
       .flags = event.flags,
       .step = process_.step_count + 1,
       .index = open.index,
       .accumulating_before = state_.accumulating_backwards,
       .work_before = state_.ordinal - state_.readings_and_waits - state_.work_at_last_backward});
  if (!event.has(flag::kReturnsGrads)) {
    ++state_.accumulating_backwards;
    return;
  }
  for (const Operand& requested : event.outputs) {
    const Meaning* meaning = process_.meaning(requested.id);
    if (meaning == nullptr) continue;
    for (const ParameterId id : meaning->parameters) {
      open.reached.push_back(id);
      state_.progress[id].arrived_in = open.index;
      if (!state_.progress[id].accumulated_since_step) state_.progress[id].unreduced_in = open.index;
    }
  }
}

void ProcessBuilder::add_gradient(const Event& event) {
  OpenBackward* open = open_backward(event.other);
  if (open == nullptr || event.inputs.empty()) return;
  const std::optional<ParameterId> owner = process_.gradient_owner(event);
  if (!owner && process_.meaning(event.inputs[0].id) == nullptr && !event.has(flag::kUndefined)) {
    open->reaches_input = true;
    add_loose_gradient(event.inputs[0].id, open->index);
  }
  if (!owner) return;
  const ParameterId id = *owner;
  Parameter& parameter = process_.parameters[id];
  Progress& progress = state_.progress[id];
  if (progress.frozen_in_flat_parameter) return;
  if (event.has(flag::kUndefined)) {
    parameter.is_zero_filled = parameter.is_zero_filled || event.has(flag::kZeroFilled);
    if (open->undefined.size() <= 2 * process_.parameters.size()) open->undefined.push_back(id);
    return;
  }
  const uint32_t backward = progress.arrived_in = open->index;
  // One that is seen only after its backward comes too late to tell whether a reducer took it.
  process_.backwards.edit(backward).is_compiled = event.has(flag::kCompiled);
  progress.unreduced_in = event.has(flag::kCompiled) ? kNone : backward;
  progress.accumulated_since_step = true;
  if (std::exchange(progress.reached_in, backward) == backward) return;
  open->reached.push_back(id);
  if (++parameter.gradients > 1 && event.value == 0) open->continued.push_back(id);
  parameter.clearings += event.value != 0 ? 1 : 0;
  parameter.last_gradient = backward;
  if (parameter.first_gradient == kNone) parameter.first_gradient = backward;
}

void ProcessBuilder::add_loose_gradient(TensorId tensor, uint32_t backward) {
  constexpr uint32_t kBackwardsSearched = 16;
  if (backward >= kBackwardsSearched && !process_.loose_leaves.contains(tensor)) return;
  LooseLeaf& leaf = process_.loose_leaves[tensor];
  if (std::exchange(leaf.last_gradient, backward) == backward) return;
  if (++leaf.gradients <= 2) (leaf.gradients == 1 ? leaf.first_gradient : leaf.second_gradient) = backward;
}

void ProcessBuilder::end_backward(const Event& event) {
  const OpenBackward* open = open_backward(event.other);
  if (event.has(flag::kInBackward) || open == nullptr) return;
  Backward& backward = process_.backwards.edit(open->index);
  backward.end = state_.ordinal;
  state_.work_at_last_backward = state_.ordinal - state_.readings_and_waits;
  process_.ends_light = event.has(flag::kLight);
  note_told_values();
  if (event.has(flag::kFailed)) {
    backward.flags |= flag::kFailed;
    backward.error = text(event.name);
    backward.failed_op = back(event.value);
    ParameterList behind;
    for (const Operand& leaf : event.inputs) {
      if (const Meaning* meaning = process_.meaning(leaf.id))
        behind.insert(behind.end(), meaning->parameters.begin(), meaning->parameters.end());
    }
    std::sort(behind.begin(), behind.end());
    backward.behind_failure = intern(behind);
  }
  close_backward(*open);
}

void ProcessBuilder::close_backward(const OpenBackward& open) {
  Backward& backward = process_.backwards.edit(open.index);
  backward.reached = intern(open.reached);
  backward.continued = intern(open.continued);
  backward.undefined = intern(open.undefined);
  backward.reaches_input = open.reaches_input;
  note_reached(open);
  state_.open_backwards.erase(state_.open_backwards.begin() + (&open - state_.open_backwards.data()));
}

void ProcessBuilder::add_pile(const Event& event) {
  constexpr size_t kMostPiles = 64;
  std::vector<GraphPile>& piles = process_.piles;
  const bool goes_on = !piles.empty() && piles.back().next_backward == process_.backwards.size();
  if (goes_on && event.value == 0) piles.back().was_dropped = true;
  if (event.value == 0 || event.inputs.empty()) return;
  if (goes_on) piles.pop_back();
  const auto is_as_large = [&](const GraphPile& each) {
    return each.stack == event.stack && each.graphs >= event.value;
  };
  if (piles.size() < kMostPiles && std::ranges::none_of(piles, is_as_large))
    piles.push_back({state_.ordinal, event.stack, event.inputs[0].id, event.value, process_.backwards.size()});
}

void ProcessBuilder::add_stale_read(const Event& event) {
  const bool is_noticed = event.has(flag::kNoticed);
  if (!in_backward() || (!is_noticed && process_.stale_reads.size() >= kMaxStaleReads)) return;
  const TensorId written =
      !event.outputs.empty() && process_.meaning(event.outputs[0].id) != nullptr ? event.outputs[0].id : 0;
  // FSDP frees the gathered weights after forward and fills them again for backward.
  if (!is_noticed && process_.code.is_inside(event.stack, FrameRole::Fsdp)) return;
  if (stale_lines_.insert({event.stack, event.name, written, is_noticed}).second) {
    process_.stale_reads.push_back({state_.ordinal, current_backward(), event});
  }
}

void ProcessBuilder::add_optimizer_event(const Event& event) {
  Optimizer& optimizer = process_.optimizers[event.subject];
  optimizer.type = text(event.name);
  process_.has_engine = process_.has_engine || event.has(flag::kByEngine);
  if (optimizer.order == 0) optimizer.order = process_.optimizers.size();
  if (event.kind == Kind::Optimizer) {
    optimizer.built = state_.ordinal;
    optimizer.built_at = event.stack;
    optimizer.backwards_before = last_backward() + 1;
    steps_before_.try_emplace(event.subject, process_.step_count);
  }
  ParameterList held, stand_ins, trainable, with_gradient, unreduced;
  Step step{.ordinal = state_.ordinal, .stack = event.stack, .optimizer = event.subject};
  for (const Operand& operand : event.inputs) {
    const Meaning& meaning = declare(operand.id);
    for (const ParameterId id : meaning.parameters) {
      const bool is_stale = state_.progress[id].shard != 0 && state_.progress[id].shard != operand.id &&
                            event.kind == Kind::Step && !operand.has(Operand::kGradient);
      const bool is_trained =
          !process_.parameters[id].is_sharded || (meaning.role == Meaning::Role::Shard && !is_stale);
      (is_trained ? held : stand_ins).push_back(id);
      if (!is_trained || event.kind != Kind::Step) continue;
      if (operand.has(Operand::kRequiresGrad)) trainable.push_back(id);
      const bool was_reached = std::exchange(state_.progress[id].accumulated_since_step, false);
      const uint32_t unreduced_in = std::exchange(state_.progress[id].unreduced_in, kNone);
      if (event.has(flag::kByEngine) ? !was_reached : !operand.has(Operand::kGradient)) continue;
      with_gradient.push_back(id);
      note_applied(id, event, operand);
      step.has_rate = step.has_rate || !operand.has(Operand::kZeroRate);
      if (unreduced_in == kNone || process_.reducers.empty()) continue;
      unreduced.push_back(id);
      step.unreduced_backward = unreduced_in;
    }
  }
  optimizer.held = intern(held);
  optimizer.stand_ins = intern(stand_ins);
  if (event.kind != Kind::Step) return;
  step.step = count_step(steps_before_[event.subject] + ++optimizer.steps);
  step.number = static_cast<uint32_t>(optimizer.steps);
  step.trainable = intern(trainable);
  step.with_gradient = intern(with_gradient);
  step.unreduced = intern(unreduced);
  process_.steps.push_back(step);
  note_step(step);
}

// A second optimizer, as in a GAN, finishes the step that the first began, and the work in between belongs to it.
uint64_t ProcessBuilder::count_step(uint64_t number) {
  if (number > process_.step_count) return process_.step_count = number;
  const Ordinal previous = process_.steps.empty() ? 0 : process_.steps.back().ordinal;
  for (size_t count = process_.backwards.size(); count > 0 && process_.backwards[count - 1].begin > previous; --count)
    process_.backwards.edit(count - 1).step = process_.step_count;
  for (size_t count = process_.collectives.size(); count > 0 && process_.collectives[count - 1].ordinal > previous;
       --count)
    process_.collectives.edit(count - 1).step = static_cast<uint32_t>(process_.step_count);
  return process_.step_count;
}

// Only the optimizer that begins a step numbers it. Another may step less often, as a GAN's generator does.
void ProcessBuilder::place_resumes() {
  uint64_t previous = 0;
  for (const Step& step : process_.steps) {
    if (own_counts_.empty()) return;
    const bool begins_step = std::exchange(previous, step.step) != step.step;
    const auto count = own_counts_.lower_bound({step.optimizer, 0});
    // The step that followed the load may have been dropped.
    if (count == own_counts_.end() || count->first.first != step.optimizer || count->first.second > step.number)
      continue;
    if (begins_step) process_.resumes[step.step] = count->second + (step.number - count->first.second);
    own_counts_.erase(count);
  }
}

void ProcessBuilder::add_update(const Event& event) {
  const Meaning* meaning = process_.meaning_of_first_input(event);
  if (!event.inputs.empty() && process_.loose_leaves.contains(event.inputs[0].id))
    process_.loose_leaves[event.inputs[0].id].updated = true;
  if (meaning != nullptr && meaning->role == Meaning::Role::Itself) note_update(meaning->parameters[0]);
}

}  // namespace gradblame
