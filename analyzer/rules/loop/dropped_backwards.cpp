// Some backwards of a step are computed and thrown away. Many loops do so on purpose, and use the gradient otherwise:
// for another optimizer, to move the weights or the input, or to estimate something.
#include "analyzer/advice/faults/gradient_handling.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::AuditedStep;
using ledger::Change;
using ledger::SteppedGradient;

class DropFinder {
 public:
  DropFinder(const ledger::ProcessAudits& audits, const AuditedStep& step)
      : audits_(audits), step_(step), process_(*step.process) {
    for (const SteppedGradient& gradient : step.gradients) {
      for (const ledger::Arrival& arrival : gradient.arrivals) {
        if (gradient.applied.has_values() && ledger::has_entered(process_, gradient, arrival.backward))
          entered_.insert(arrival.backward);
      }
    }
  }

  Sightings<DroppedBackwards> find() {
    if (std::ranges::any_of(step_.gradients, [&](const SteppedGradient& each) { return has_overflow(each); }))
      return std::nullopt;
    std::map<StackId, DroppedBackwards> found;
    for (const SteppedGradient& gradient : step_.gradients) {
      if (std::optional<DroppedBackwards> fault = dropped_from(gradient))
        found.try_emplace(fault->stack, *fault).first->second.parameters.push_back(gradient.id);
    }
    return entered_.empty() ? std::nullopt : std::optional(std::move(found));
  }

 private:
  // A scaler or a guard then drops the finite backwards of that group too.
  bool has_overflow(const SteppedGradient& gradient) const {
    return std::ranges::any_of(gradient.arrivals, [&](const ledger::Arrival& each) {
      return process_.backwards[each.backward].is_non_finite() || (each.sketch.size != 0 && !each.sketch.is_usable());
    });
  }

  std::optional<DroppedBackwards> dropped_from(const SteppedGradient& gradient) const {
    if (!gradient.applied.has_values()) return std::nullopt;
    std::vector<uint32_t> kept, dropped;
    for (const ledger::Arrival& each : gradient.arrivals) {
      if (each.sketch.has_values()) (is_dropped(gradient, each.backward) ? dropped : kept).push_back(each.backward);
    }
    std::erase_if(dropped, [&](uint32_t backward) { return !is_wasted(gradient, backward, kept); });
    if (dropped.empty()) return std::nullopt;
    DroppedBackwards fault{.step = step_.step, .backward = dropped[0], .dropped = dropped.size(), .kept = kept.size()};
    blame(gradient, fault);
    return fault;
  }

  // A small coefficient may be what scaling has left of it.
  bool is_dropped(const SteppedGradient& gradient, uint32_t backward) const {
    if (ledger::has_backward(gradient.contents, backward) || ledger::has_entered(process_, gradient, backward))
      return false;
    return (gradient.account != nullptr && gradient.account->is_linear) || !audits_.backward(backward).is_read;
  }

  bool is_wasted(const SteppedGradient& gradient, uint32_t index, const std::vector<uint32_t>& kept) const {
    const Backward& backward = process_.backwards[index];
    const bool is_read = audits_.backward(index).is_read;
    if (is_read && backward.reaches_input) return false;
    // What went through a flat tensor may have been weighed, and found wanting.
    if (is_read && !gradient.is_followed()) return false;
    const auto is_its_like = [&](uint32_t other) {
      return process_.backwards[other].stack == backward.stack && process_.backwards[other].reached == backward.reached;
    };
    const auto is_on_same_weights = [&](uint32_t other) {
      return !moves_between(std::min(index, other), std::max(index, other));
    };
    const auto is_stepped = [&](ParameterId id) { return step_.gradient_of(id) != nullptr; };
    const bool serves_nothing_else =
        !is_read && !entered_.contains(index) && std::ranges::all_of(process_.list(backward.reached), is_stepped);
    return std::ranges::any_of(
        kept, [&](uint32_t other) { return (serves_nothing_else || is_its_like(other)) && is_on_same_weights(other); });
  }

  bool moves_between(uint32_t first, uint32_t last) const {
    const auto step = std::ranges::upper_bound(process_.steps, process_.backwards[first].begin, {}, &Step::ordinal);
    if (step != process_.steps.end() && step->ordinal < process_.backwards[last].begin) return true;
    for (uint32_t index = first; index < last; ++index) {
      if (audits_.backward(index).moves_weights) return true;
    }
    return false;
  }

  void blame(const SteppedGradient& gradient, DroppedBackwards& fault) const {
    const auto is_like_one_applied = [&](const Change& change) {
      return std::ranges::any_of(gradient.changes,
                                 [&](const Change& each) { return each.is_on_path && each.stack == change.stack; });
    };
    bool is_copy_left = false;
    for (const Change& change : gradient.changes) {
      const bool is_left_behind = change.kind == Change::Kind::Copied && !change.is_used &&
                                  is_like_one_applied(change) && ledger::has_backward(change.scaled, fault.backward);
      const bool wipes = ledger::has_backward(change.lost, fault.backward) && change.stack != 0 &&
                         !process_.code.has_frame(change.stack, FrameRole::Fsdp) &&
                         change.kind != Change::Kind::InBackward;
      if (!is_left_behind && (!wipes || (is_copy_left && change.kind == Change::Kind::Cleared))) continue;
      is_copy_left = is_copy_left || is_left_behind;
      fault.stack = change.stack;
      fault.is_overwritten = change.kind != Change::Kind::Cleared;
    }
  }

  const ledger::ProcessAudits& audits_;
  const AuditedStep& step_;
  const Process& process_;
  std::set<uint32_t> entered_;  // Into the step of any parameter.
};

}  // namespace

void find_dropped_backwards(const ledger::ProcessAudits& audits, const AuditedSteps& steps, RuleResult& result) {
  const Process& process = *steps[0]->process;
  std::map<StackId, std::vector<DroppedBackwards>> unread;
  const auto examine = [&](const AuditedStep& step) {
    Sightings<DroppedBackwards> found = DropFinder(audits, step).find();
    for (const auto& [line, fault] : found.value_or(std::map<StackId, DroppedBackwards>())) {
      if (line != 0 && !audits.backward(fault.backward).is_read) unread[line].push_back(fault);
    }
    return found;
  };
  for (const Habit<DroppedBackwards>& habit : find_habits(steps, examine)) {
    unread.erase(habit.first().stack);
    result.add_about_parameters(process, describe(process, habit.first(), habit.onset),
                                {.stop_by_step = habit.onset.step, .same_parameters = true});
  }
  for (const auto& [line, faults] : unread) {
    if (faults.size() > 1)
      result.add_about_parameters(process, describe_occasional(process, faults[0]), {.same_parameters = true});
  }
}

}  // namespace gradblame
