// Process groups, collectives and DDP's reducer.
#include <algorithm>
#include <set>
#include <utility>

#include "analyzer/model/process_builder.h"

namespace gradblame {
namespace {

constexpr uint64_t kMaxWorldSize = 1U << 20;

int bounded(uint64_t number) { return static_cast<int>(std::min(number, kMaxWorldSize)); }

}  // namespace

void ProcessBuilder::join_world(const Event& event) {
  process_.joined = world_is_declared_ = true;
  process_.rank = bounded(event.value);
  process_.world_size = bounded(event.other);
  ++worlds_;
  is_unwinding_ = false;
}

// Names start again at "0" when a program destroys its groups and makes new ones.
void ProcessBuilder::add_group(const Event& event) {
  std::string key = world_prefix() + std::string(text(event.name)) + "/" + std::to_string(event.other);
  // A C++ program need not name its groups. They are then paired in the order of their first use.
  if (event.name == 0) key += "#" + std::to_string(++unnamed_groups_[key]);
  process_.groups[event.subject] = {key, bounded(event.value), bounded(event.other)};
  if (world_is_declared_ || (process_.joined && bounded(event.other) <= process_.world_size)) return;
  process_.joined = true;
  process_.rank = bounded(event.value);
  process_.world_size = bounded(event.other);
}

void ProcessBuilder::finish_groups() {
  for (auto& [id, group] : process_.groups) {
    const std::string name = group.key.substr(0, std::min(group.key.rfind('/'), group.key.find(":host")));
    if (const auto members = members_.find(name); members != members_.end()) group.members = members->second;
    // Nothing says which ranks an unnamed subgroup joins, so it is compared with no other.
    if (group.size < process_.world_size && group.key.find('#') != std::string::npos)
      group.key += "@" + std::to_string(process_.rank);
  }
}

void ProcessBuilder::set_payload(const Event& event) {
  state_.purpose = event.name;
  state_.payload = intern(declare_all(event.inputs));
}

void ProcessBuilder::add_collective(const Event& event) {
  if (!process_.groups.contains(event.subject)) return;
  Collective collective{.ordinal = state_.ordinal,
                        .work_before = state_.ordinal - state_.readings_and_waits,
                        .number = state_.collective_counts[event.subject]++,
                        .bytes = event.value,
                        .group = event.subject,
                        .flags = event.flags,
                        .step = static_cast<uint32_t>(process_.step_count + 1),
                        .forwards = static_cast<uint32_t>(process_.reductions.size()),
                        .stack = event.stack,
                        .op = event.name,
                        .purpose = state_.purpose,
                        .layout = event.detail,
                        .payload = state_.payload,
                        .peer = bounded(event.other) - 1};
  const Meaning* direct =
      state_.payload == 0 && event.inputs.size() == 1 ? process_.meaning(event.inputs[0].id) : nullptr;
  if (direct != nullptr && event.inputs[0].has(Operand::kGradient)) collective.payload = intern(direct->parameters);
  process_.collectives.push_back(collective);
}

void ProcessBuilder::add_reducer(const Event& event) {
  process_.reducers[event.subject] = {event.stack, static_cast<uint32_t>(event.value), declare_all(event.inputs)};
  process_.groups.try_emplace(static_cast<uint32_t>(event.value));  // A damaged trace may never declare it.
  const ParameterList& awaited = process_.reducers[event.subject].parameters;
  const auto wrap = std::find_if(process_.wraps.rbegin(), process_.wraps.rend(), [&](const Wrap& each) {
    return each.reducer == 0 && (awaited.empty() || has_parameter(each.parameters, awaited[0]));
  });
  if (wrap == process_.wraps.rend()) return;
  wrap->reducer = event.subject;
  if (!wrap->is_earlier()) return;
  // What was frozen when it was built, and not what is frozen now.
  const std::set<ParameterId> is_awaited(awaited.begin(), awaited.end());
  wrap->frozen = wrap->parameters;
  std::erase_if(wrap->frozen, [&](ParameterId id) { return is_awaited.contains(id); });
}

void ProcessBuilder::close_reduction(uint32_t reducer) {
  const auto open = state_.open_reductions.find(reducer);
  if (open == state_.open_reductions.end()) return;
  process_.reductions.edit(open->second.index).marked = intern(open->second.marked);
  state_.open_reductions.erase(open);
}

void ProcessBuilder::arm(const Event& event) {
  if (!process_.reducers.contains(event.subject)) return;
  close_reduction(event.subject);
  state_.open_reductions[event.subject].index = process_.reductions.size();
  process_.reductions.push_back({.reducer = event.subject, .armed = state_.ordinal, .flags = event.flags});
}

void ProcessBuilder::add_mark(const Event& event) {
  const auto open = state_.open_reductions.find(event.subject);
  const Meaning* meaning = process_.meaning_of_first_input(event);
  if (open == state_.open_reductions.end() || !in_backward() || meaning == nullptr || meaning->parameters.empty())
    return;
  Reduction& reduction = process_.reductions.edit(open->second.index);
  reduction.last_backward = current_backward();
  if (reduction.first_backward == kNone) reduction.first_backward = reduction.last_backward;
  // The reducer fails at the first mark too many, so only a damaged trace has more.
  if (open->second.marked.size() <= 2 * process_.parameters.size())
    open->second.marked.push_back(meaning->parameters[0]);
}

void ProcessBuilder::finish_reduction(const Event& event) {
  if (!process_.reducers.contains(event.subject)) return;
  for (const ParameterId id : process_.reducers[event.subject].parameters) state_.progress[id].unreduced_in = kNone;
  if (const auto open = state_.open_reductions.find(event.subject); open != state_.open_reductions.end()) {
    Reduction& reduction = process_.reductions.edit(open->second.index);
    reduction.finished = true;
    if (reduction.first_backward == kNone) reduction.first_backward = reduction.last_backward = current_backward();
  }
  close_reduction(event.subject);
}

}  // namespace gradblame
