#include "analyzer/rules/ranks/hand_exchanges.h"

#include <set>

#include "analyzer/graph/value_graph.h"
#include "analyzer/lore/ops.h"

namespace gradblame {

std::vector<bool> exchanged_by_hand(const Process& process, Ordinal from, Exchanged what) {
  constexpr size_t kMostCallSites = 16;
  std::vector<bool> exchanged(process.parameters.size());
  std::set<StackId> sites;
  for (const Collective& collective : process.collectives) {
    if (collective.ordinal < from || collective.purpose != 0 ||
        process.code.is_inside(collective.stack, FrameRole::Ddp))
      continue;
    // Weights that are gathered when all is done are saved or compared.
    const bool is_for_record = !process.steps.empty() && collective.ordinal > process.steps.back().ordinal &&
                               ops::has(process.trace.text(collective.op), ops::Gathers);
    if (what == Exchanged::Weights && is_for_record) continue;
    for (const ParameterId id : process.list(what == Exchanged::Either ? collective.payload : 0)) exchanged[id] = true;
    if (sites.size() == kMostCallSites || !sites.insert(collective.stack).second) continue;
    const auto next = std::find_if(process.backwards.begin(), process.backwards.end(),
                                   [&](const Backward& each) { return each.begin > collective.ordinal; });
    const ValueGraph graph(process, next == process.backwards.begin() ? 1 : std::prev(next)->begin,
                           next == process.backwards.end() ? process.trace.end() : next->begin);
    std::vector<bool> sent(graph.nodes().size());
    for (auto id = static_cast<NodeId>(sent.size()); id-- > 0;) {
      if (graph.node(id).stack != collective.stack &&
          !(sent[id] && ops::has(graph.node(id).name, ops::OnlyMovesValues)))
        continue;
      for (const ValueEdge& edge : graph.inputs(id)) {
        if (edge.parameter != kNone && (what == Exchanged::Either || !edge.is_gradient()))
          exchanged[edge.parameter] = true;
        if (edge.from != kNone) sent[edge.from] = true;
      }
    }
  }
  return exchanged;
}

bool reduces_in_hooks(const Process& process, const Backward& backward) {
  const Code& code = process.code;
  return std::ranges::any_of(process.collectives, [&](const Collective& each) {
    if (each.ordinal <= backward.begin || each.ordinal >= backward.end) return false;
    const bool is_untied = each.purpose == 0 && each.payload == 0;
    const bool is_torchs =
        code.call(each.stack).is(FrameRole::Engine) || code.is_inside(each.stack, FrameRole::SyncBatchNorm);
    return is_untied && !is_torchs && code.location(each.stack) != code.location(backward.stack);
  });
}

}  // namespace gradblame
