// An optimizer stepped a replicated parameter on a gradient that was not wholly averaged over the ranks.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/causes/wrappers.h"
#include "analyzer/model/names.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/ranks/hand_exchanges.h"
#include "analyzer/rules/ranks/outside_wrapper.h"
#include "analyzer/rules/ranks/unreduced_shards.h"

namespace gradblame {
namespace {

// What autograd.grad returns cannot be tied to a parameter either.
bool may_reduce_returned_gradients(const Process& process, const Backward& backward, const Step& step) {
  return !backward.accumulates() &&
         std::any_of(process.collectives.begin(), process.collectives.end(), [&](const Collective& each) {
           return each.ordinal > backward.begin && each.ordinal < step.ordinal;
         });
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
    if (wrap->reducer == 0 || wrap->parameters.empty() || wrap->ordinal > before || !process.owns(wrap->module, id))
      continue;
    const bool was_there = process.parameters[id].tensor < process.parameters[wrap->parameters.back()].tensor;
    const bool is_ignored = was_there && !has_parameter(wrap->parameters, id);
    return is_ignored || process.groups.at(process.reducers.at(wrap->reducer).group).size < 2 ? nullptr : &*wrap;
  }
  return nullptr;
}

struct Reason {
  Cause cause;
  std::vector<std::string> fixes;
};

// The program's own assignment to DDP's flag, in one of the functions that lead to the forward.
std::optional<Reason> sync_flag_before(const Process& process, StackId forward) {
  for (const Call& call : process.code.calls(forward)) {
    if (call.origin != Origin::User) continue;
    const syntax::Outline& outline = process.code.outline(call.file_id);
    const syntax::Statement *own = outline.at(call.line), *chosen = nullptr;
    for (const size_t index : outline.assignments_to("require_backward_grad_sync")) {
      const syntax::Statement& each = outline[index];
      if (own != nullptr && each.function == own->function && each.value.literal != "True" &&
          (chosen == nullptr || each.first < call.line))
        chosen = &each;
    }
    if (chosen == nullptr) continue;
    const bool is_late = chosen->first > call.line;
    return Reason{{CauseKind::NoSync,
                   is_late ? "Syncing is set here, after the forward, which is where DDP reads the flag"
                           : "Syncing is switched off here for the last forward before the optimizer's step",
                   process.site_at_line(call.stack, chosen->first)},
                  {is_late ? "set it before the forward at " + process.site(call.stack).brief()
                           : "make this true for the last micro-batch of each window, the one just before the step"}};
  }
  return std::nullopt;
}

// The reducer expected their gradients, and heard of none. A move or a cast makes autograd drop its hooks.
Reason lost_hooks(const ValueGraph& graph, const Wrap& wrap, ParameterId id) {
  const Process& process = graph.process();
  for (NodeId node = graph.first_node_from(wrap.ordinal); node < graph.nodes().size(); ++node) {
    const bool converts = graph.node(node).name == "to" && graph.node(node).barrier == Barrier::GradOff;
    if (converts && std::ranges::count(graph.inputs(node), id, &ValueEdge::parameter) > 0) {
      return {{CauseKind::ParameterReplaced,
               say(process, "They are moved or cast here, which removes the hooks that {ddp} put on them"),
               process.site(graph.node(node).stack)},
              {say(process, "do this before {wrapping}, or build the {wrapper} anew afterwards")}};
    }
  }
  return {{.label = say(process, "{Ddp} expected their gradients, but its hooks on them did not run")},
          {say(process, "build the {wrapper} anew after anything that moves, casts or swaps the parameters")}};
}

Reason reason_for(const Process& process, const ValueGraph& graph, const Step& step, const Wrap& wrap, ParameterId id) {
  if (has_parameter(wrap.frozen, id)) {
    return {{CauseKind::UnfrozenAfterWrap,
             say(process, "They become trainable here, after {ddp} chose which parameters to average"),
             process.site(process.switches_before(step.ordinal)[id].stack)},
            {"keep them trainable from the start, and hold them still with a learning rate of 0",
             python_or_cpp(process, "or wrap the model in a new DDP after thawing them",
                           "or build a new reducer after thawing them")}};
  }
  if (!has_parameter(wrap.parameters, id)) {
    return {{CauseKind::ParameterReplaced,
             say(process, "They are put into the model here, after {ddp} took its parameters"),
             process.site(process.parameters[id].declared_at)},
            {say(process, "do this before {wrapping}")}};
  }
  const Backward& backward = process.backwards[step.unreduced_backward];
  if (!backward.accumulates()) {
    return {{CauseKind::WrapperBypassed,
             say(process,
                 "autograd.grad returns the gradients past {ddp}, which sees only those that backward() accumulates"),
             process.site(backward.stack)},
            {"call backward(inputs=...) in its place",
             "or all_reduce the returned gradients, and divide by the world size"}};
  }
  const StackId read = first_read(graph, step.unreduced_backward, id);
  const bool has_wrapper = process.code.native() == nullptr;
  if (read == 0 && has_wrapper)
    return {{.label = "The forward that used them was not seen"},
            {"call the DDP wrapper for the forward, outside no_sync() for the last micro-batch"}};
  if (has_wrapper && !process.code.has_module(read, wrap.wrapper)) {
    const StackId entry = call_into(process, read, wrap.module);
    return {{CauseKind::WrapperBypassed,
             "This calls into the model without its DDP wrapper, whose forward is what arms the averaging",
             process.site(entry != 0 ? entry : read)},
            {"call the wrapper itself; if this is another method of the model, reach it from forward"}};
  }
  const auto spent = std::find_if(process.reductions.begin(), process.reductions.end(), [&](const Reduction& each) {
    return each.reducer == wrap.reducer && each.finished && each.last_backward < step.unreduced_backward &&
           each.armed > graph.forward_start(step.unreduced_backward) && each.armed < backward.begin;
  });
  if (spent != process.reductions.end()) {
    return {{CauseKind::EarlierBackward,
             say(process, "{Ddp} averages once for each {forward}, and this earlier backward used that up"),
             process.site(process.backwards[spent->last_backward].stack)},
            {"add the losses and call backward once", say(process, "or {arm} for each backward")}};
  }
  const bool was_armed = std::ranges::any_of(process.reductions, [&](const Reduction& each) {
    return each.reducer == wrap.reducer && each.marked == 0 && each.armed < backward.begin &&
           each.armed > graph.forward_start(step.unreduced_backward);
  });
  if (was_armed) return lost_hooks(graph, wrap, id);
  if (!has_wrapper) {
    return {{CauseKind::NoSync, "The reducer was not told of this backward, the last before the optimizer's step",
             process.site(backward.stack)},
            {"call prepare_for_backward on the reducer before the last backward of each step"}};
  }
  StackId call = read;
  for (const Call& each : process.code.calls(read)) {
    if (each.module == wrap.wrapper) call = each.stack;
  }
  if (std::optional<Reason> flag = sync_flag_before(process, call)) return *flag;
  return {
      {CauseKind::NoSync, "The last forward before the optimizer's step ran here, under no_sync", process.site(call)},
      {"leave no_sync() for the last micro-batch of each window, the one just before the step"}};
}

std::vector<Finding> explain(const Process& process, const Step& step, const ParameterList& unreduced) {
  const Backward& backward = process.backwards[step.unreduced_backward];
  if (reduces_in_hooks(process, backward) || may_reduce_returned_gradients(process, backward, step) ||
      left_reduction_unfinished(process, step.unreduced_backward))
    return {};
  const std::vector<bool> exchanged = exchanged_by_hand(process, backward.begin);
  const ValueGraph graph = ValueGraph::leading_to(process, step.unreduced_backward);
  std::vector<Finding> found;
  std::map<ModuleId, size_t> by_module;
  for (const ParameterId id : unreduced) {
    if (exchanged[id]) continue;
    const auto [known, is_new] = by_module.try_emplace(process.parameters[id].module, found.size());
    if (is_new) {
      Reason reason = reason_for(process, graph, step, *wrap_around(process, id, step.ordinal), id);
      found.push_back({.kind = FindingKind::UnsyncedGradients,
                       .message = fmt::format("took the step at {} on gradients that were not averaged over the ranks",
                                              process.site(step.stack).brief()),
                       .context = "Nothing is raised, and from here on each rank trains a model of its own.",
                       .step = step.step,
                       .cause = std::move(reason.cause),
                       .fixes = std::move(reason.fixes),
                       .focus = {.backward = step.unreduced_backward},
                       .only_changes_values = true});
    }
    found[known->second].parameters.push_back(process.parameters[id].name);
  }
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
    if (std::optional<Finding> finding = find_unreduced_shards(*process))
      result.add_about_parameters(*process, *finding, {.stop_by_step = finding->step});
    std::set<ListId> seen{0};
    for (const Step& step : process->steps) {
      // A later step that is alike has its ops recorded, and is explained instead.
      if (step.unreduced_backward != kNone && !seen.contains(step.unreduced) &&
          process->with_ops_like(step.unreduced_backward) != step.unreduced_backward &&
          std::ranges::any_of(process->steps, [&](const Step& later) {
            return later.ordinal > step.ordinal && later.unreduced == step.unreduced &&
                   process->backwards[later.unreduced_backward].has_ops();
          }))
        continue;
      if (!seen.insert(step.unreduced).second) continue;
      if (!result.is_within(seen.size() - 1, kMostExplainedSteps, "averaging, in sets of parameters that lacked it"))
        break;
      ParameterList unreduced = process->list(step.unreduced);
      std::erase_if(unreduced, [&](ParameterId id) {
        return process->parameters[id].is_sharded || wrap_around(*process, id, step.ordinal) == nullptr;
      });
      if (unreduced.empty()) continue;
      const std::string likeness = likeness_of(*process, process->backwards[step.unreduced_backward], unreduced);
      for (Finding& finding : explanations.get(likeness, [&] { return explain(*process, step, unreduced); })) {
        result.add_about_parameters(*process, std::move(finding), {.stop_by_step = step.step});
      }
    }
  }
  result.add_all(find_outside_wrapper(job));
  return result;
}

}  // namespace gradblame
