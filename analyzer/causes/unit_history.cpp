#include "analyzer/causes/unit_history.h"

#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using trace::StateOwner;

bool is_of(const Event& event, StateOwner owner) {
  return event.kind == Kind::UnitState && event.value == static_cast<uint64_t>(owner);
}

// A unit without parameters has only its own state; otherwise its parameters' state says more.
bool tells_state(const Process& process, const Event& event) {
  const auto unit = process.units.find(event.subject);
  return unit != process.units.end() &&
         is_of(event, unit->second.parameters.empty() ? StateOwner::Unit : StateOwner::Parameters);
}

}  // namespace

std::map<uint32_t, UnitHistory> unit_history(const Process& process, Ordinal from, const Backward& backward) {
  std::map<uint32_t, UnitHistory> histories;
  for (const auto& [number, unit] : process.units) histories[number];
  process.trace.visit(
      from, backward.end != 0 ? backward.end : process.trace.end(), [&](Ordinal ordinal, const Event& event) {
        if (ordinal == backward.begin) {
          for (auto& [number, history] : histories) {
            history.in_forward_at_backward =
                !history.states.empty() && history.states.back().starts_with(api::kStateForward);
            history.states.emplace_back("backward()");
          }
        }
        if ((event.kind != Kind::UnitState && event.kind != Kind::UnitOutput) || !histories.contains(event.subject))
          return;
        UnitHistory& history = histories[event.subject];
        const std::string_view state = process.trace.text(event.name);
        if (event.kind == Kind::UnitOutput && ordinal < backward.begin) {
          for (const Operand& output : event.inputs) history.returned.insert(output.id);
          history.returned_at = ordinal;
          if (history.first_returned_at == 0) history.first_returned_at = ordinal;
        }
        // Prefetching sets another unit's parameter state for a moment; a unit's own state is never faked.
        if (is_of(event, StateOwner::Unit) && ordinal > backward.begin && contains(state, api::kStateBackward))
          history.began_backward = true;
        if (tells_state(process, event) && !process.code.is_inside(event.stack, FrameRole::Prefetch))
          history.states.emplace_back(state);
      });
  return histories;
}

std::optional<size_t> first_unsettled_backward(const Process& process) {
  std::optional<size_t> found;
  std::set<uint32_t> busy;
  size_t next = 0;
  process.trace.visit_landmarks_of({Kind::UnitState, Kind::BackwardEnd}, [&](Ordinal ordinal, const Event& event) {
    if (is_of(event, StateOwner::Parameters) || is_of(event, StateOwner::Unit)) {
      const uint32_t key = event.subject * 2 + (is_of(event, StateOwner::Unit) ? 1 : 0);
      if (contains(process.trace.text(event.name), api::kStateBackward)) {
        busy.insert(key);
      } else {
        busy.erase(key);
      }
    }
    while (next < process.backwards.size() && process.backwards[next].end < ordinal) ++next;
    if (found || next == process.backwards.size() || process.backwards[next].end != ordinal) return;
    const Backward& backward = process.backwards[next];
    if (backward.failed() || (!busy.empty() && backward.accumulates())) found = next;
  });
  return found;
}

std::optional<Event> first_unit_activity(const Process& process) {
  std::optional<Event> first;
  process.trace.visit_landmarks_of({Kind::UnitState}, [&](Ordinal, const Event& event) {
    if (!first && is_of(event, StateOwner::Unit) && process.units.contains(event.subject) &&
        process.trace.text(event.name) != api::kStateIdle)
      first = event;
  });
  return first;
}

bool is_gathered(const Process& process, uint32_t unit, Ordinal at) {
  bool gathered = false;
  process.trace.visit_landmarks_of({Kind::UnitState}, [&](Ordinal ordinal, const Event& event) {
    if (ordinal < at && event.subject == unit && is_of(event, StateOwner::Storage))
      gathered = process.trace.text(event.name) == api::kStateGathered;
  });
  return gathered;
}

Trail expected_states(const Unit& unit) {
  if (unit.kind == kFsdp2)
    return {"should be", {"FORWARD", "IDLE", "backward()", "PRE_BACKWARD", "POST_BACKWARD", "IDLE"}};
  if (unit.parameters.empty())
    return {"should be", {"FORWARD_BACKWARD", "IDLE", "backward()", "FORWARD_BACKWARD", "IDLE"}};
  return {"should be", {"FORWARD", "IDLE", "backward()", "BACKWARD_PRE", "BACKWARD_POST", "IDLE"}};
}

Trail actual_states(const UnitHistory& history, bool failed) {
  constexpr size_t kMostStates = 12;
  Trail trail{"was", history.states};
  if (trail.stations.size() > kMostStates) {
    trail.stations.erase(trail.stations.begin() + 1, trail.stations.end() - kMostStates + 2);
    trail.stations[0] = "...";
  }
  trail.stations.emplace_back(failed ? "error" : "left so");
  if (trail.stations.size() > 1) trail.cut_after = trail.stations.size() - 2;
  return trail;
}

}  // namespace gradblame
