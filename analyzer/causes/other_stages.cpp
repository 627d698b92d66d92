#include "analyzer/causes/other_stages.h"

#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

// A schedule may run all of a step's forwards before the first of their backwards.
constexpr Ordinal kLongestStep = 2'000'000;

struct Receipt {
  const Process* process = nullptr;
  const Collective* receive = nullptr;
};

bool is_send(const Process& process, const Collective& call) {
  return ops::has(process.trace.text(call.op), ops::Sends);
}
bool is_receive(const Process& process, const Collective& call) {
  return ops::has(process.trace.text(call.op), ops::Receives);
}

// Sends and receives between two ranks of a group pair up in their order.
std::optional<Receipt> arrival_of(const Job& job, const Process& sender, const Collective& send) {
  const Group& group = sender.groups.at(send.group);
  const auto own_place = std::ranges::lower_bound(sender.collectives, send.ordinal, {}, &Collective::ordinal);
  auto earlier = std::count_if(sender.collectives.begin(), own_place, [&](const Collective& each) {
    return each.group == send.group && each.peer == send.peer && is_send(sender, each);
  });
  for (const auto& process : job.processes) {
    for (size_t index = 0; index < process->collectives.size(); ++index) {
      const Collective call = process->collectives[index];
      const Group& own = process->groups.at(call.group);
      if (call.peer == group.rank && own.rank == send.peer && own.key == group.key && own.members == group.members &&
          is_receive(*process, call) && earlier-- == 0)
        return Receipt{process.get(), process->collectives.pin(index)};
    }
  }
  return std::nullopt;
}

ValueGraph step_around(const Process& process, Ordinal ordinal) {
  const auto next = std::ranges::lower_bound(process.steps, ordinal, {}, &Step::ordinal);
  const Ordinal first = next == process.steps.begin() ? 1 : std::prev(next)->ordinal;
  const Ordinal last = next == process.steps.end() ? process.trace.end() : next->ordinal;
  return {process, std::max(first, ordinal - std::min(ordinal - 1, kLongestStep)),
          std::min(last, ordinal + kLongestStep)};
}

const Collective* send_at(const Process& process, const ValueNode& node) {
  const auto call = std::ranges::lower_bound(process.collectives, node.ordinal, {}, &Collective::ordinal);
  return node.kind == Kind::Collective && call != process.collectives.end() && is_send(process, *call) ? call.pin()
                                                                                                       : nullptr;
}

struct Fate {
  bool reaches_loss = false;
  std::optional<LaterCut> cut{};
};

Fate follow(const Job& job, const Process& sender, const Collective& send, int stages_left);

// The ops that the received values reach with gradient, and the first of the program's own that stops it.
Fate fate_of(const Job& job, const Receipt& arrival, int stages_left) {
  const Process& process = *arrival.process;
  const ValueGraph graph = step_around(process, arrival.receive->ordinal);
  const NodeId start = graph.node_at(arrival.receive->ordinal);
  if (start == kNone) return {.reaches_loss = true};
  std::vector<NodeId> ends;
  for (NodeId id = start; id < graph.nodes().size(); ++id) {
    if (graph.node(id).kind == Kind::BackwardBegin) ends.push_back(id);
  }
  const std::vector<bool> used = graph.ancestors(ends, false);
  std::vector<bool> carried(graph.nodes().size());
  carried[start] = true;
  Fate fate;
  for (NodeId id = start + 1; id < graph.nodes().size(); ++id) {
    const ValueNode& node = graph.node(id);
    const auto is_carried = [&](const ValueEdge& edge) { return edge.from != kNone && carried[edge.from]; };
    const Collective* onward = send_at(process, node);
    if (std::ranges::none_of(graph.inputs(id), is_carried) || (node.kind == Kind::Collective && onward == nullptr))
      continue;
    // A stage makes a leaf of what it receives, and hands the gradient on itself.
    carried[id] = node.barrier == Barrier::None || process.code.is_inside(node.stack, FrameRole::Pipeline);
    if (onward != nullptr) return stages_left > 0 ? follow(job, process, *onward, stages_left - 1) : Fate{true};
    if (node.kind == Kind::BackwardBegin) return {.reaches_loss = true};
    if (!carried[id] && used[id] && !fate.cut) fate.cut = {&process, describe_cut(graph, id)};
  }
  return fate;
}

Fate follow(const Job& job, const Process& sender, const Collective& send, int stages_left) {
  const std::optional<Receipt> arrival = arrival_of(job, sender, send);
  return arrival ? fate_of(job, *arrival, stages_left) : Fate{.reaches_loss = true};
}

}  // namespace

std::optional<LaterCut> cut_in_later_stage(const Job& job, const Process& process, size_t backward) {
  constexpr int kMostStages = 256;
  if (std::ranges::none_of(process.collectives.representatives(),
                           [&](const Collective& each) { return is_send(process, each); }))
    return std::nullopt;
  const ValueGraph graph = step_around(process, process.backwards[backward].begin);
  std::set<NodeId> results;
  for (const NodeId loss : graph.losses(process.backwards[backward])) {
    for (const ValueEdge& edge : graph.inputs(loss)) results.insert(edge.from);
  }
  std::optional<LaterCut> found;
  for (NodeId id = 0; id < graph.nodes().size(); ++id) {
    const Collective* send = send_at(process, graph.node(id));
    const auto is_made_by_one = [&](const ValueEdge& edge) {
      return edge.from != kNone && results.contains(edge.from);
    };
    const auto is_result = [&](const ValueEdge& edge) {  // Or is that, detached.
      return is_made_by_one(edge) ||
             (edge.from != kNone && std::ranges::any_of(graph.inputs(edge.from), is_made_by_one));
    };
    if (send == nullptr || std::ranges::none_of(graph.inputs(id), is_result)) continue;
    if (const Fate fate = follow(job, process, *send, kMostStages); !fate.reaches_loss && !found) found = fate.cut;
  }
  return found;
}

}  // namespace gradblame
