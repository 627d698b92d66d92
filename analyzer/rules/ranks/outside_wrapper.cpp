#include "analyzer/rules/ranks/outside_wrapper.h"

#include <fmt/core.h>

#include <charconv>

#include "analyzer/graph/loss_terms.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/ranks/hand_exchanges.h"

namespace gradblame {
namespace {

constexpr uint64_t kFewestUnaveraged = 2;
constexpr size_t kMostListsExamined = 8;

bool is_wrappers_own(const Process& process, const Collective& call) {
  return call.purpose != 0 || process.code.is_inside(call.stack, "/nn/parallel/distributed.py") ||
         process.code.is_inside(call.stack, "/distributed/fsdp/");
}

bool is_among_ranks(const Process& process, const Collective& call) { return process.groups.at(call.group).size > 1; }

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
  const Ordinal first = index > 0 ? process.backwards[index - 1].end : 1;
  const Ordinal last = index + 1 < process.backwards.size() ? process.backwards[index + 1].begin : process.trace.end();
  const ValueGraph graph(process, first, last);
  const std::vector<bool> shapes_loss = graph.ancestors(graph.losses(backward), false),
                          computed = computed_from_parameters(graph);
  Traffic traffic;
  for (const Collective& call : process.collectives) {
    if (call.ordinal < first || call.ordinal > last || !is_among_ranks(process, call) || is_wrappers_own(process, call))
      continue;
    const NodeId node = graph.node_at(call.ordinal);
    const std::string_view op = process.trace.text(call.op);
    const bool is_in_model =
        (call.flags & (flag::kInBackward | flag::kInFunction)) != 0 || is_in_forward(process.code, call.stack);
    traffic.joins_models |= is_in_model || op.ends_with("send") || contains(op, "recv") ||
                            (node != kNone && shapes_loss[node] && computed[node]);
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
  const auto is_meanwhile = [&](const Collective& call) {
    return call.ordinal > first.backwards[own.first_gradient].begin &&
           call.ordinal < first.backwards[own.last_gradient].end;
  };
  return own.values.moved_digest != 0 && std::ranges::none_of(first.collectives, is_meanwhile) &&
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
    return (is_wrapped && wrappers_reach_others) || parameter.gradients < kFewestUnaveraged || parameter.replaced ||
           !is_trained_alike(job, parameter) || (!is_wrapped && is_equal_copy(job, parameter));
  });
  return found;
}

void explain_place(const Process& process, const Step& step, ParameterId id, bool others_are_averaged,
                   Finding& finding) {
  const Parameter& parameter = process.parameters[id];
  const Optimizer& optimizer = process.optimizers.at(step.optimizer);
  const StackId made =
      parameter.module != 0 ? process.module(process.root_of(parameter.module)).built_at : parameter.declared_at;
  const std::string by_hand = "all_reduce their gradients before the step, and divide by the world size";
  const Wrap* wrap = wrapper_of(process, id);
  if (wrap != nullptr && wrap->is_earlier() && wrap->reducer == 0) {
    finding.cause = {CauseKind::WrapperBypassed, "No forward of their DDP wrapper armed the averaging before this step",
                     process.site(step.stack)};
    finding.fixes = {"call the DDP wrapper for the forward, outside no_sync() for the last micro-batch"};
  } else if (wrap != nullptr) {
    finding.cause = {CauseKind::OutsideWrapper, "This wrapper averages over a group that holds only its own rank",
                     process.site(wrap->stack)};
    finding.fixes = {wrap->kind == "FSDP1" ? "with shards of one rank, use NO_SHARD on a mesh or a group of all ranks"
                                           : "give it a group of all the ranks that train this model"};
  } else if (others_are_averaged) {
    finding.cause = {CauseKind::OutsideWrapper, "They are created here, and belong to nothing that averages gradients",
                     process.site(process.code.location(made) != 0 ? made : optimizer.built_at)};
    finding.story = {{Role::Optimizer, fmt::format("This {} steps them on each rank", optimizer.type),
                      process.site(optimizer.built_at)}};
    finding.fixes = {
        process.wraps.empty() ? by_hand
        : process.code.has_file(process.wraps[0].stack, "/accelerate/")
            ? "make them part of a module that goes through accelerator.prepare"
            : say(process, "make them part of the model before {wrapping}, or give them a {wrapper} of their own")};
    if (!process.wraps.empty()) finding.fixes.push_back("or " + by_hand);
  } else {
    finding.severity = Severity::Warning;
    finding.cause = {CauseKind::OutsideWrapper,
                     "Nothing averages their gradients before this step, although the ranks share their results",
                     process.site(step.stack)};
    finding.fixes = {
        python_or_cpp(process, "wrap the model in DistributedDataParallel", "give the parameters to a c10d::Reducer"),
        "or " + by_hand};
  }
  finding.remarks = {"If each rank is meant to have its own, allow this finding in gradblame.toml."};
}

}  // namespace

RuleResult find_outside_wrapper(const Job& job) {
  RuleResult result;
  const Process& process = *job.processes[0];
  if (job.processes.size() < 2 || !process.unobserved.empty() || process.has_gaps) return result;
  const bool wrappers_reach_others =
      process.has_engine ||
      std::ranges::any_of(process.collectives,
                          [&](const Collective& call) {
                            return (call.purpose != 0 || (call.flags & flag::kInBackward) != 0) &&
                                   is_among_ranks(process, call);
                          }) ||
      std::ranges::any_of(process.reducers,
                          [&](const auto& each) { return process.groups.at(each.second.group).size > 1; });
  std::set<ListId> seen;
  for (const Step& step : process.steps) {
    ParameterList lone = seen.insert(step.with_gradient).second &&
                                 result.is_within(seen.size(), kMostListsExamined,
                                                  "averaging outside a wrapper, in sets of stepped parameters")
                             ? unaveraged(job, step, wrappers_reach_others)
                             : ParameterList();
    if (lone.empty()) continue;
    const Backward& first = process.backwards[process.parameters[lone[0]].first_gradient];
    const auto after = std::ranges::partition_point(process.backwards,
                                                    [&](const Backward& each) { return each.begin < step.ordinal; });
    if (after == process.backwards.begin()) continue;
    const Traffic traffic = traffic_around(process, static_cast<size_t>(after - process.backwards.begin() - 1));
    const std::vector<bool> exchanged = exchanged_by_hand(process, first.begin);
    const bool others_are_averaged = wrappers_reach_others || std::ranges::count(exchanged, true) > 0;
    // Ranks that share nothing in their steps run experiments of their own.
    if (traffic.joins_models || reduces_in_hooks(process, first) ||
        !(others_are_averaged || traffic.shares_results || !process.units.empty()))
      continue;
    std::erase_if(lone, [&](ParameterId id) {
      return exchanged[id] || traffic.unexplained_bytes >= fewest_bytes(process.parameters[id]);
    });
    for (const ParameterId id : lone) {
      Finding finding{.kind = FindingKind::UnsyncedGradients,
                      .message = "took steps on gradients that were not averaged over the ranks",
                      .context = "Nothing is raised, and each rank trains values of its own.",
                      .parameters = {process.parameters[id].name},
                      .step = step.step,
                      .only_changes_values = true};
      explain_place(process, step, id, others_are_averaged, finding);
      for (const auto& rank : job.processes) finding.ranks.push_back(rank->rank);
      finding.cause.ranks = finding.ranks;
      result.add_about_parameters(process, std::move(finding), {.stop_by_step = kAnyStep});
    }
  }
  return result;
}

}  // namespace gradblame
