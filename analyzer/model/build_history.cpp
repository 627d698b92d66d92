// Each parameter's History. Its `non_zero`, and the first move, come with the values in build_values.cpp.
#include "analyzer/model/process_builder.h"

namespace gradblame {

// A backward of another kind than those that the last step applied is there for the gradients themselves.
void ProcessBuilder::note_reached(const OpenBackward& open) {
  const Backward& backward = process_.backwards[open.index];
  state_.backwards_at_last_end = process_.backwards.size();
  const BuildState::BackwardKind kind(backward.stack, open.reaches_input);
  state_.kinds_so_far.insert(kind);
  has_light_backwards_ = has_light_backwards_ || !backward.has_ops();
  // Without an optimizer only the writes show an update, and an older trace has just the first.
  const bool would_show_update =
      !process_.steps.empty() || (process_.trace.observed(trace::Observation::Changes) && !has_light_backwards_);
  if (!backward.accumulates()) return;
  for (const ParameterId id : open.reached) {
    History& history = process_.parameters[id].history;
    const bool is_training =
        would_show_update && backward.completed() && state_.rounds[history.optimizer].kinds.contains(kind);
    if (history.applied.yes == 0 || is_training) history.applied.add(false, open.index);
  }
}

// Gives the first of the backwards since this optimizer's last step.
uint32_t ProcessBuilder::end_round(uint32_t optimizer) {
  BuildState::Round& round = state_.rounds[optimizer];
  const uint32_t first = std::exchange(round.first_backward, last_backward() + 1);
  if (first >= state_.backwards_at_last_end) return first;
  if (first == 0) {  // A new optimizer, whose round is the whole run so far.
    round.kinds = state_.kinds_so_far;
    return first;
  }
  round.kinds.clear();
  for (size_t index = first; index < state_.backwards_at_last_end; ++index) {
    const Backward backward = process_.backwards[index];
    round.kinds.emplace(backward.stack, backward.reaches_input);
  }
  return first;
}

void ProcessBuilder::note_step(const Step& step) {
  const uint32_t first = end_round(step.optimizer), last = last_backward();
  if (first == last + 1) return;
  for (const ParameterId id : process_.list(process_.optimizers.at(step.optimizer).held)) {
    const uint32_t arrived = state_.progress[id].arrived_in;
    process_.parameters[id].history.arrived.add(arrived != kNone && arrived >= first, last);
  }
  for (const ParameterId id : process_.list(step.trainable)) {
    History& history = process_.parameters[id].history;
    // A tensor may get its first gradient before anything has made it known as a parameter.
    const bool came_with_gradient =
        first == 0 && history.applied.last_yes == last && process_.parameters[id].module == 0;
    if (history.arrived.last_yes == last || came_with_gradient) continue;
    history.first_awaited_in_vain = std::min(history.first_awaited_in_vain, history.last_awaited_in_vain = last);
  }
}

void ProcessBuilder::note_applied(ParameterId id, const Event& step, const Operand& weight) {
  if (last_backward() == kNone) return;
  History& history = process_.parameters[id].history;
  history.optimizer = step.subject;
  history.applied.add(true, last_backward());
  history.has_rate.add(!weight.has(Operand::kZeroRate), last_backward());
}

void ProcessBuilder::note_update(ParameterId id) {
  process_.parameters[id].updated = true;
  end_round(0);
  if (last_backward() != kNone) process_.parameters[id].history.applied.add(true, last_backward());
}

void ProcessBuilder::add_moves(const Event& event) {
  const uint32_t now = process_.backward_before(back(event.value));
  const uint32_t before = std::min(now, process_.backward_before(back(event.other)) + 1);
  for (const bool has_moved : {false, true}) {
    for (const Operand& weight : has_moved ? event.outputs : event.inputs) {
      const Meaning* meaning = now != kNone ? process_.meaning(weight.id) : nullptr;
      for (const ParameterId id : meaning != nullptr ? meaning->parameters : process_.list(0)) {
        History& history = process_.parameters[id].history;
        history.moved.add(has_moved, now);
        if (!has_moved) history.moved.final_no.first = std::min(history.moved.final_no.first, before);
        history.is_stepped_on_zeros = weight.has(Operand::kZero);
      }
    }
  }
}

void ProcessBuilder::add_change(const Event& event) {
  const Meaning* meaning = process_.meaning_of_first_input(event);
  if (meaning == nullptr || meaning->role != Meaning::Role::Itself) return;
  History& history = process_.parameters[meaning->parameters[0]].history;
  history.changed_without_gradient = std::min(process_.backward_before(back(event.value)), last_backward());
  history.changed_at = event.stack;
}

// Only changes are told. So a weight that was read and never told to move did not, and a gradient that was last zero
// stayed so through all later steps on it.
void ProcessBuilder::finish_histories() {
  const auto last_with_values = static_cast<uint32_t>(process_.backwards_with_values() - 1);
  for (Parameter& parameter : process_.parameters) {
    History& history = parameter.history;
    if (parameter.values.digest != 0 && history.moved.yes == 0 && history.steps() > 0)
      history.moved.add(false, history.first_step());
    Streak& zeros = history.non_zero.final_no;
    const uint32_t last = std::min({parameter.last_gradient, history.applied.last_yes, last_with_values});
    if (zeros.observations == 0) continue;
    if (!process_.trace.observed(trace::Observation::Changes) || last == kNone || last < zeros.first) {
      zeros = {};
      continue;
    }
    zeros.last = last;
    zeros.observations = process_.backwards[last].step - process_.backwards[zeros.first].step + 1;
  }
}

}  // namespace gradblame
