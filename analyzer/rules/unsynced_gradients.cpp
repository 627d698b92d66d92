// An optimizer stepped a replicated parameter on a gradient that was not wholly averaged over the ranks.
#include <algorithm>
#include <set>

#include "analyzer/advice/faults/unsynced_gradients.h"
#include "analyzer/causes/lost_gradients.h"
#include "analyzer/causes/wrappers.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/ranks/hand_exchanges.h"
#include "analyzer/rules/ranks/outside_wrapper.h"
#include "analyzer/rules/ranks/parted_replicas.h"
#include "analyzer/rules/ranks/unreduced_shards.h"

namespace gradblame {
namespace {

// What autograd.grad returns cannot be tied to a parameter either.
bool may_reduce_returned_gradients(const Process& process, const Backward& backward, const Step& step) {
  return !backward.accumulates() && !process.collectives_in(backward.begin, step.ordinal).empty();
}

// A parameter that is unused leaves its whole bucket unreduced, which is that finding's consequence.
bool left_reduction_unfinished(const Process& process, uint32_t backward) {
  return std::any_of(process.reductions.begin(), process.reductions.end(), [&](const Reduction& each) {
    return !each.finished && each.first_backward <= backward && backward <= each.last_backward;
  });
}

// The wrapper that the parameter belongs under, also if it was put into the module later.
const Wrap* wrap_around(const Process& process, ParameterId id, Ordinal before) {
  for (auto wrap = process.wraps.rbegin(); wrap != process.wraps.rend(); ++wrap) {
    const bool averages = wrap->reducer != 0 && !wrap->parameters.empty();
    if (!averages || wrap->ordinal > before || !process.owns(wrap->module, id)) continue;
    const bool was_there = process.parameters[id].tensor < process.parameters[wrap->parameters.back()].tensor;
    const bool is_ignored = was_there && !has_parameter(wrap->parameters, id);
    return is_ignored || process.groups.at(process.reducers.at(wrap->reducer).group).size < 2 ? nullptr : &*wrap;
  }
  return nullptr;
}

// The program's own assignment to DDP's flag, in one of the functions that lead to the forward.
std::optional<UnsyncedGradients::Blame> sync_flag_before(const Process& process, StackId forward) {
  using enum UnsyncedGradients::Reason;
  for (const Call& call : process.code.calls(forward)) {
    if (call.origin != Origin::User) continue;
    const syntax::Outline& outline = process.code.outline(call.file_id);
    const syntax::Statement *own = outline.at(call.line), *chosen = nullptr;
    for (const size_t index : outline.assignments_to(api::kRequireSync)) {
      const syntax::Statement& each = outline[index];
      const bool may_switch_off = own != nullptr && each.function == own->function && each.value.literal != "True";
      if (may_switch_off && (chosen == nullptr || each.first < call.line)) chosen = &each;
    }
    if (chosen != nullptr)
      return {{chosen->first > call.line ? FlagSetLate : FlagSwitchedOff, call.stack, chosen->first}};
  }
  return std::nullopt;
}

// The reducer expected their gradients, and heard of none. A move or a cast makes autograd drop its hooks.
UnsyncedGradients::Blame lost_hooks(const ValueGraph& graph, const Wrap& wrap, ParameterId id) {
  for (NodeId node = graph.first_node_from(wrap.ordinal); node < graph.nodes().size(); ++node) {
    const bool converts =
        ops::has(graph.node(node).name, ops::Converts) && graph.node(node).barrier == Barrier::GradOff;
    if (converts && std::ranges::count(graph.inputs(node), id, &ValueEdge::parameter) > 0)
      return {UnsyncedGradients::Reason::Converted, graph.node(node).stack};
  }
  return {UnsyncedGradients::Reason::HooksLost};
}

UnsyncedGradients::Blame why_unsynced(const ValueGraph& graph, const Step& step, ParameterId id) {
  using enum UnsyncedGradients::Reason;
  const Process& process = graph.process();
  const Wrap& wrap = *wrap_around(process, id, step.ordinal);
  if (has_parameter(wrap.frozen, id)) return {UnfrozenAfterWrap, process.switches_before(step.ordinal)[id].stack};
  if (!has_parameter(wrap.parameters, id)) return {AddedAfterWrap, process.parameters[id].declared_at};
  const Backward& backward = process.backwards[step.unreduced_backward];
  if (!backward.accumulates()) return {ReturnedByGrad, backward.stack};
  const StackId read = first_read(graph, step.unreduced_backward, id);
  const bool has_wrapper = process.code.native() == nullptr;
  if (read == 0 && has_wrapper) return {ForwardUnseen};
  if (has_wrapper && !process.code.has_module(read, wrap.wrapper)) {
    const StackId entry = call_into(process, read, wrap.module);
    return {WrapperBypassed, entry != 0 ? entry : read};
  }
  const Ordinal forward_start = graph.forward_start(step.unreduced_backward);
  const auto is_armed_by_forward = [&](const Reduction& each) {
    return each.reducer == wrap.reducer && each.armed > forward_start && each.armed < backward.begin;
  };
  for (const Reduction& each : process.reductions) {
    if (is_armed_by_forward(each) && each.finished && each.last_backward < step.unreduced_backward)
      return {EarlierBackward, process.backwards[each.last_backward].stack};
  }
  const auto heard_of_none = [&](const Reduction& each) { return is_armed_by_forward(each) && each.marked == 0; };
  if (std::ranges::any_of(process.reductions, heard_of_none)) return lost_hooks(graph, wrap, id);
  if (!has_wrapper) return {ReducerNotPrepared, backward.stack};
  if (process.code.has_module(backward.stack, wrap.wrapper)) return {BackwardInsideForward, backward.stack};
  // DDP's forward arms the reducer unless syncing is off.
  if (std::ranges::any_of(process.reductions, is_armed_by_forward)) return {Unknown};
  StackId call = read;
  for (const Call& each : process.code.calls(read)) {
    if (each.module == wrap.wrapper) call = each.stack;
  }
  return sync_flag_before(process, call).value_or(UnsyncedGradients::Blame{NoSync, call});
}

// A later step that is alike has its ops recorded, and is explained instead.
bool has_better_recorded_step(const Process& process, const Step& step) {
  return step.unreduced_backward != kNone &&
         process.with_ops_like(step.unreduced_backward) != step.unreduced_backward &&
         std::ranges::any_of(process.steps.representatives(), [&](const Step& later) {
           return later.ordinal > step.ordinal && later.unreduced == step.unreduced &&
                  process.backwards[later.unreduced_backward].has_ops();
         });
}

std::vector<Finding> explain_unsynced(const Process& process, const Step& step, const ParameterList& unreduced) {
  const Backward& backward = process.backwards[step.unreduced_backward];
  if (reduces_in_hooks(process, backward) || may_reduce_returned_gradients(process, backward, step) ||
      left_reduction_unfinished(process, step.unreduced_backward))
    return {};
  const std::vector<bool> exchanged = exchanged_by_hand(process, backward.begin);
  const ValueGraph graph = ValueGraph::leading_to(process, step.unreduced_backward);
  std::vector<UnsyncedGradients> faults;
  std::map<ModuleId, size_t> by_module;
  for (const ParameterId id : unreduced) {
    if (exchanged[id]) continue;
    const auto [known, is_new] = by_module.try_emplace(process.parameters[id].module, faults.size());
    if (is_new) faults.push_back({std::addressof(step), why_unsynced(graph, step, id)});
    faults[known->second].parameters.push_back(id);
  }
  std::vector<Finding> found;
  found.reserve(faults.size());
  for (const UnsyncedGradients& fault : faults) found.push_back(describe(process, fault));
  return found;
}

}  // namespace

template <>
RuleResult check<FindingKind::UnsyncedGradients>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  constexpr size_t kMostExplainedSteps = 8;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    if (const std::optional<UnreducedShards> fault = find_unreduced_shards(*process))
      result.add_about_parameters(*process, describe(*process, *fault), {.stop_by_step = fault->step.step});
    std::set<ListId> seen{0};
    for (const Step& step : process->steps.representatives()) {
      if (seen.contains(step.unreduced) || has_better_recorded_step(*process, step)) continue;
      seen.insert(step.unreduced);
      if (!result.is_within(seen.size() - 1, kMostExplainedSteps, "averaging, in sets of parameters that lacked it"))
        break;
      ParameterList unreduced = process->list(step.unreduced);
      std::erase_if(unreduced, [&](ParameterId id) {
        return process->parameters[id].is_sharded || wrap_around(*process, id, step.ordinal) == nullptr;
      });
      if (unreduced.empty()) continue;
      const std::string likeness = likeness_of(*process, process->backwards[step.unreduced_backward], unreduced);
      for (Finding& finding :
           explanations.get(*process, likeness, [&] { return explain_unsynced(*process, step, unreduced); })) {
        result.add_about_parameters(*process, std::move(finding), {.stop_by_step = step.step});
      }
    }
  }
  result.add_all(find_outside_wrapper(job));
  std::set<std::string> known;
  for (const Fault& each : result.faults) known.insert(each.finding.parameters.begin(), each.finding.parameters.end());
  result.add_all(find_parted_replicas(job, known));
  return result;
}

}  // namespace gradblame
