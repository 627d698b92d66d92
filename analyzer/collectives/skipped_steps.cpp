#include "analyzer/collectives/skipped_steps.h"

#include <algorithm>

#include "analyzer/control/parting.h"
#include "analyzer/graph/value_graph.h"

namespace gradblame {
namespace {

constexpr size_t kMostRoundsTried = 32;

// The op that made the stand-in for the loss, before any scaling for accumulation or mixed precision.
NodeId origin_of_loss(const ValueGraph& graph, NodeId backward) {
  NodeId origin = kNone;
  for (NodeId id = backward; !graph.inputs(id).empty() && graph.inputs(id)[0].from != kNone;) {
    if (origin != kNone && !graph.carries(id, graph.inputs(id)[0])) break;
    origin = id = graph.inputs(id)[0].from;
  }
  return origin;
}

// Since the call before it.
std::optional<int64_t> work_up_to(const Lane& lane, uint64_t number) {
  const std::optional<size_t> place = lane.place_of(number), before = lane.place_of(number - 1);
  if (!place || !before) return std::nullopt;
  return static_cast<int64_t>(lane.call_at(*place).work_before - lane.call_at(*before).work_before);
}

}  // namespace

Stretch stretch_to(const Lane& lane, uint64_t number, const Collective* call) {
  const Collective* agreed = number > 0 ? lane.call_number(number - 1) : nullptr;
  return {lane.process, agreed != nullptr ? agreed->ordinal : 1,
          call != nullptr ? call->ordinal : lane.process->trace.end(), call != nullptr ? call->stack : 0};
}

// The skipper ran more than the runner between two calls back then.
std::optional<Skip> find_earlier_skip(const Lane& runner, const Lane& skipper, uint64_t end) {
  std::vector<std::pair<int64_t, uint64_t>> surpluses;
  for (uint64_t number = 1; number < std::min({end, runner.count(), skipper.count()}); ++number) {
    const std::optional<int64_t> ours = work_up_to(runner, number), theirs = work_up_to(skipper, number);
    const int64_t surplus = ours && theirs ? *theirs - *ours : 0;
    if (surplus > 0) surpluses.emplace_back(-surplus, number);
  }
  std::ranges::sort(surpluses);
  surpluses.resize(std::min(surpluses.size(), kMostRoundsTried));
  std::ranges::sort(surpluses, {}, [](const auto& each) { return each.second; });
  for (const auto& [surplus, number] : surpluses) {
    const auto branch = find_skipped_round(stretch_to(runner, number, runner.call_number(number)),
                                           stretch_to(skipper, number, skipper.call_number(number)));
    if (branch) return Skip{*branch, number};
  }
  return std::nullopt;
}

std::optional<Skip> find_empty_backward(const Lane& runner, const Lane& skipper) {
  const Process& process = *skipper.process;
  for (size_t index = 0; index < process.backwards.size() && index < runner.process->backwards.size(); ++index) {
    const Backward &empty = process.backwards[index], &full = runner.process->backwards[index];
    if (!empty.completed() || empty.reached != 0 || full.reached == 0) continue;
    const ValueGraph graph = ValueGraph::leading_to(process, index);
    const std::vector<NodeId> losses = graph.losses(empty);
    const NodeId made = losses.empty() ? kNone : origin_of_loss(graph, losses[0]);
    if (made == kNone) return std::nullopt;
    const Coverage usual(*runner.process, runner.process->after_backwards(index), full.begin);
    return Skip{find_branch(process, graph.node(made).stack, usual), skipper.calls_before(empty.end)};
  }
  return std::nullopt;
}

}  // namespace gradblame
