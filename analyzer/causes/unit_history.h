// The states that FSDP's units went through.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "analyzer/model/process.h"

namespace gradblame {

// One unit, from a forward to the end of its backward.
struct UnitHistory {
  std::vector<std::string> states{};  // With the start of backward among them.
  std::set<TensorId> returned{};      // The tensors that backward was armed on.
  Ordinal first_returned_at = 0, returned_at = 0;
  bool in_forward_at_backward = false;
  bool began_backward = false;
};

std::map<uint32_t, UnitHistory> unit_history(const Process& process, Ordinal from, const Backward& backward);

// The first backward that failed, or that left a unit in another state than IDLE.
std::optional<size_t> first_unsettled_backward(const Process& process);

// The first change of a unit's own state to another than IDLE.
std::optional<Event> first_unit_activity(const Process& process);

bool is_gathered(const Process& process, uint32_t unit, Ordinal at);

Trail expected_states(const Unit& unit);
Trail actual_states(const UnitHistory& history, bool failed);

}  // namespace gradblame
