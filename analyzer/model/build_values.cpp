// The classes of losses, gradients and weights.
#include "analyzer/model/process_builder.h"

namespace gradblame {

void ProcessBuilder::add_loss_values(const Event& event) {
  if (const uint32_t index = process_.backward_before(back(event.value)); index != kNone)
    process_.backwards.edit(index).loss_classes = event.subject & Operand::kNonFinite;
}

void ProcessBuilder::add_gradient_values(const Event& event) {
  const uint32_t index = process_.backward_before(back(event.value));
  const std::optional<ParameterId> owner = process_.gradient_owner(event);
  if (index == kNone || !owner) return;
  const ParameterId id = *owner;
  const Operand& gradient = event.inputs[0];
  ParameterValues& values = process_.parameters[id].values;
  const Turned turned{back(event.other), gradient.flags, event.has(flag::kUnreadInputs)};
  History& history = process_.parameters[id].history;
  const bool follows_zeros = history.non_zero.final_no.observations > 0;
  history.non_zero.add(!gradient.has(Operand::kZero), index);
  if (gradient.has(Operand::kZero)) {
    if (follows_zeros && !process_.backwards[index].has_all_values()) return;
    values.zeroed_in = index;
    values.zeroed = turned;
    return;
  }
  history.gradient.add(event.subject);
  if (!gradient.has(Operand::kNonFinite)) return;
  if (index != state_.non_finite_in) {
    close_non_finite();
    state_.non_finite_in = index;
    process_.backwards.edit(index).turned = turned;
  }
  if (state_.non_finite.size() < process_.parameters.size()) state_.non_finite.push_back(id);
}

void ProcessBuilder::add_surge(const Event& event) {
  const uint32_t index = process_.backward_before(back(event.value));
  const Meaning* meaning = process_.meaning_of_first_input(event);
  const bool is_one = meaning != nullptr && meaning->parameters.size() == 1;
  if (index != kNone) process_.surges.push_back({index, event.subject, is_one ? meaning->parameters[0] : kNone});
}

void ProcessBuilder::close_non_finite() {
  if (state_.non_finite_in != kNone)
    process_.backwards.edit(state_.non_finite_in).non_finite = intern(state_.non_finite);
  state_.non_finite.clear();
}

void ProcessBuilder::note_told_values() {
  Folded<Backward>& backwards = process_.backwards;
  for (; state_.told_backwards < backwards.size() && backwards.size() - state_.told_backwards > process_.values_lag;
       ++state_.told_backwards)
    backwards.edit(state_.told_backwards).values_told_by = state_.ordinal;
}

void ProcessBuilder::add_weight_values(const Event& event) {
  const Meaning* meaning = process_.meaning_of_first_input(event);
  if (meaning == nullptr) return;
  const Operand& weight = event.inputs[0];
  for (const ParameterId id : meaning->parameters) {
    ParameterValues& values = process_.parameters[id].values;
    if (event.has(flag::kMoved)) {
      values.moved_digest = static_cast<uint32_t>(event.other);
      values.moved_by = back(event.value);
      const uint32_t backward = process_.backward_before(values.moved_by);
      process_.parameters[id].history.moved.add(true, backward != kNone ? backward : 0);
    }
    if (event.has(flag::kUnreadResult)) {
      if (values.spoiled_by == 0)
        std::tie(values.lost_after, values.unread_steps) = std::pair(back(event.value), event.subject);
    } else if (event.value == 0) {
      values.digest = static_cast<uint32_t>(event.other);
      values.first_classes = weight.flags;
    } else if (weight.has(Operand::kNonFinite) && values.spoiled_by == 0 &&
               (values.first_classes & Operand::kNonFinite) == 0) {
      values.spoiled_by = back(event.value);
      values.spoiled_classes = weight.flags;
      values.unread_steps = event.subject;
    }
  }
}

}  // namespace gradblame
