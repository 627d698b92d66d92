#include "analyzer/rules/ranks/outside_wrapper.h"

#include <charconv>

#include "analyzer/advice/faults/unsynced_gradients.h"
#include "analyzer/collectives/alignment.h"
#include "analyzer/graph/loss_terms.h"
#include "analyzer/rules/ranks/hand_exchanges.h"

namespace gradblame {
namespace {

constexpr uint64_t kFewestUnaveraged = 2;
constexpr size_t kMostListsExamined = 8;

bool is_wrappers_own(const Process& process, const Collective& call) {
  return call.purpose != 0 || process.code.is_inside(call.stack, FrameRole::Ddp) ||
         process.code.is_inside(call.stack, FrameRole::Fsdp);
}

uint64_t fewest_bytes(const Parameter& parameter) {
  uint64_t count = 1;
  for (const char *at = parameter.shape.data(), *end = at + parameter.shape.size(); at != end;) {
    uint64_t size = 1;
    const char* next = std::from_chars(at, end, size).ptr;
    at = next == at ? at + 1 : next;
    count *= size;
  }
  return count;
}

// What the program's own collectives do in one step.
struct Traffic {
  bool joins_models = false;  // Values pass between the ranks' models, which may then be shards, experts or stages.
  bool shares_results = false;
  uint64_t unexplained_bytes = 0;
};

Traffic traffic_around(const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  const Ordinal first = process.after_backwards(index);
  const Ordinal last = index + 1 < process.backwards.size() ? process.backwards[index + 1].begin : process.trace.end();
  const ValueGraph graph(process, first, last);
  const std::vector<bool> shapes_loss = graph.ancestors(graph.losses(backward), false),
                          computed = computed_from_parameters(graph);
  Traffic traffic;
  for (const Collective& call : process.collectives_in(first, last)) {
    if (!is_among_ranks(process, call) || is_wrappers_own(process, call)) continue;
    const NodeId node = graph.node_at(call.ordinal);
    const bool is_in_model =
        (call.flags & (flag::kInBackward | flag::kInFunction)) != 0 || is_in_forward(process.code, call.stack);
    const bool feeds_loss = node != kNone && shapes_loss[node] && computed[node];
    traffic.joins_models |= is_in_model || is_send_or_receive(process, call) || feeds_loss;
    const bool is_result = node != kNone && computed[node] && call.payload == 0;
    traffic.shares_results |= is_result;
    if (!is_result && call.payload == 0 && call.ordinal > backward.begin) traffic.unexplained_bytes += call.bytes;
  }
  return traffic;
}

bool is_trained_alike(const Job& job, const Parameter& own) {
  return std::ranges::all_of(job.processes, [&](const auto& process) {
    const std::optional<ParameterId> same = process->parameter_named(own.name);
    return same && process->parameters[*same].shape == own.shape && process->parameters[*same].gradients > 0;
  });
}

// As a reference that every rank trains alike, before or after the wrapped model, to compare the two.
bool is_equal_copy(const Job& job, const Parameter& own) {
  const Process& first = *job.processes[0];
  const auto meanwhile =
      first.collectives_in(first.backwards[own.first_gradient].begin, first.backwards[own.last_gradient].end);
  return own.values.moved_digest != 0 && meanwhile.empty() &&
         std::ranges::all_of(job.processes, [&](const auto& process) {
           const std::optional<ParameterId> same = process->parameter_named(own.name);
           return same && process->parameters[*same].values.moved_digest == own.values.moved_digest;
         });
}

const Wrap* wrapper_of(const Process& process, ParameterId id) {
  const auto found = std::ranges::find_if(
      process.wraps, [&](const Wrap& wrap) { return wrap.module != 0 && process.owns(wrap.module, id); });
  return found == process.wraps.end() ? nullptr : &*found;
}

// A wrapper that does reach other ranks answers for all that lies in it, also for what it is told to ignore.
ParameterList unaveraged(const Job& job, const Step& step, bool wrappers_reach_others) {
  const Process& process = *job.processes[0];
  ParameterList found = process.list(step.with_gradient);
  std::erase_if(found, [&](ParameterId id) {
    const Parameter& parameter = process.parameters[id];
    const bool is_wrapped = parameter.is_sharded || parameter.wrap != kNone || wrapper_of(process, id) != nullptr;
    if (parameter.gradients < kFewestUnaveraged || parameter.replaced || !is_trained_alike(job, parameter)) return true;
    return is_wrapped ? wrappers_reach_others : is_equal_copy(job, parameter);
  });
  return found;
}

OutsideWrapper why_outside(const Process& process, const Step* step, ParameterId id, bool others_are_averaged) {
  using enum OutsideWrapper::Reason;
  if (const Wrap* wrap = wrapper_of(process, id)) {
    if (wrap->is_earlier() && wrap->reducer == 0) return {NeverArmed, step->stack, step, id};
    return {wrap->kind == kFsdp1 ? Fsdp1OfOne : GroupOfOne, wrap->stack, step, id};
  }
  if (!others_are_averaged) return {NothingAveraged, step->stack, step, id};
  const Parameter& parameter = process.parameters[id];
  const StackId made =
      parameter.module != 0 ? process.module(process.root_of(parameter.module)).built_at : parameter.declared_at;
  const bool is_prepared =
      !process.wraps.empty() && process.code.has_frame(process.wraps[0].stack, FrameRole::Accelerate);
  return {is_prepared ? LeftOutOfAccelerate : LeftOut,
          process.code.location(made) != 0 ? made : process.optimizers.at(step->optimizer).built_at, step, id};
}

bool has_wrapper_among_ranks(const Process& process) {
  const auto is_exchange = [&](const Collective& call) {
    return (call.purpose != 0 || (call.flags & flag::kInBackward) != 0) && is_among_ranks(process, call);
  };
  const auto has_peers = [&](const auto& reducer) { return process.groups.at(reducer.second.group).size > 1; };
  return process.has_engine || std::ranges::any_of(process.collectives.representatives(), is_exchange) ||
         std::ranges::any_of(process.reducers, has_peers);
}

}  // namespace

RuleResult find_outside_wrapper(const Job& job) {
  RuleResult result;
  const Process& process = *job.processes[0];
  if (job.processes.size() < 2 || !process.unobserved.empty() || process.has_gaps) return result;
  const bool wrappers_reach_others = has_wrapper_among_ranks(process);
  std::set<ListId> seen;
  for (const Step& step : process.steps.representatives()) {
    if (!seen.insert(step.with_gradient).second) continue;
    if (!result.is_within(seen.size(), kMostListsExamined,
                          "averaging outside a wrapper, in sets of stepped parameters"))
      break;
    ParameterList parameters = unaveraged(job, step, wrappers_reach_others);
    if (parameters.empty()) continue;
    const Backward& first = process.backwards[process.parameters[parameters[0]].first_gradient];
    const uint32_t last = process.backward_before(step.ordinal);
    if (last == kNone) continue;
    const Traffic traffic = traffic_around(process, last);
    const std::vector<bool> exchanged = exchanged_by_hand(process, first.begin);
    const bool others_are_averaged = wrappers_reach_others || std::ranges::count(exchanged, true) > 0;
    // Ranks that share nothing in their steps run experiments of their own.
    const bool train_together = others_are_averaged || traffic.shares_results || !process.units.empty();
    if (!train_together || traffic.joins_models || reduces_in_hooks(process, first)) continue;
    std::erase_if(parameters, [&](ParameterId id) {
      return exchanged[id] || traffic.unexplained_bytes >= fewest_bytes(process.parameters[id]);
    });
    for (const ParameterId id : parameters) {
      result.add_about_parameters(process,
                                  describe(job, why_outside(process, std::addressof(step), id, others_are_averaged)),
                                  {.stop_by_step = kAnyStep});
    }
  }
  return result;
}

}  // namespace gradblame
