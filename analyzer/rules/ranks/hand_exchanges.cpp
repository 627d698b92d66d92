#include "analyzer/rules/ranks/hand_exchanges.h"

#include <set>

#include "analyzer/graph/value_classes.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

// Weights that are gathered and never written back are only saved or compared.
std::set<ParameterId> written_after(const ValueGraph& graph, const Collective& call) {
  const Code& code = graph.process().code;
  const bool is_by_optimizer = code.has_frame(call.stack, FrameRole::OptimizerStep);
  const ValueClasses classes(graph);
  std::set<ParameterId> written;
  for (NodeId id = graph.first_node_from(call.ordinal); id < graph.nodes().size(); ++id) {
    if (!is_by_optimizer && code.has_frame(graph.node(id).stack, FrameRole::OptimizerStep)) continue;
    written.insert(classes.parameter_written_by(id));
    if (graph.node(id).name != ops::kSetData) continue;
    const Event op = graph.process().event_at(graph.node(id).ordinal);
    if (const Meaning* meaning = op.inputs.empty() ? nullptr : graph.process().meaning(op.inputs[0].id))
      written.insert(meaning->parameters.begin(), meaning->parameters.end());
  }
  return written;
}

}  // namespace

std::vector<bool> exchanged_by_hand(const Process& process, Ordinal from, Exchanged what) {
  constexpr size_t kMostCallSites = 16;
  std::vector<bool> exchanged(process.parameters.size());
  std::set<StackId> sites;
  for (const Collective& collective : process.collectives.representatives()) {
    if (collective.ordinal < from || collective.purpose != 0 ||
        process.code.is_inside(collective.stack, FrameRole::Ddp))
      continue;
    const bool gathers = ops::has(process.trace.text(collective.op), ops::Gathers);
    if (gathers && !process.steps.empty() && collective.ordinal > process.steps.back().ordinal) continue;
    for (const ParameterId id : process.list(what == Exchanged::Either ? collective.payload : 0)) exchanged[id] = true;
    if (sites.size() == kMostCallSites || !sites.insert(collective.stack).second) continue;
    const auto next = std::ranges::upper_bound(process.backwards, collective.ordinal, {}, &Backward::begin);
    const ValueGraph graph(process, next == process.backwards.begin() ? 1 : std::prev(next)->begin,
                           next == process.backwards.end() ? process.trace.end() : next->begin);
    const std::set<ParameterId> written = gathers ? written_after(graph, collective) : std::set<ParameterId>();
    std::vector<bool> sent(graph.nodes().size());
    for (auto id = static_cast<NodeId>(sent.size()); id-- > 0;) {
      if (graph.node(id).stack != collective.stack &&
          !(sent[id] && ops::has(graph.node(id).name, ops::OnlyMovesValues)))
        continue;
      for (const ValueEdge& edge : graph.inputs(id)) {
        const bool counts =
            edge.is_gradient() ? what == Exchanged::Either : !gathers || written.contains(edge.parameter);
        if (edge.parameter != kNone && counts) exchanged[edge.parameter] = true;
        if (edge.from != kNone) sent[edge.from] = true;
      }
    }
  }
  return exchanged;
}

bool reduces_in_hooks(const Process& process, const Backward& backward) {
  const Code& code = process.code;
  return std::ranges::any_of(process.collectives_in(backward.begin, backward.end), [&](const Collective& each) {
    const bool is_untied = each.purpose == 0 && each.payload == 0;
    const bool is_torchs =
        code.call(each.stack).is(FrameRole::Engine) || code.is_inside(each.stack, FrameRole::SyncBatchNorm);
    return is_untied && !is_torchs && code.location(each.stack) != code.location(backward.stack);
  });
}

}  // namespace gradblame
