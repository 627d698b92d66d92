#include "analyzer/rules/kept/piles.h"

#include "analyzer/advice/faults/graph_kept.h"
#include "analyzer/causes/keepers.h"
#include "analyzer/model/ending.h"

namespace gradblame {
namespace {

// Beside training, a pile is a fault only if it is large, and far larger than any that a backward went through.
constexpr uint64_t kFewestBesideTraining = 48, kTimesUsedPile = 4;
constexpr size_t kBackwardsSearched = 8, kRoundsCompared = 3;

// True as well where that cannot be told.
bool is_used(const Process& process, const GraphPile& pile) {
  if (pile.next_backward == process.backwards.size()) return false;
  const size_t count = std::min(kBackwardsSearched, process.backwards.size() - pile.next_backward);
  const std::vector later(process.backwards.from(pile.next_backward),
                          process.backwards.from(pile.next_backward + count));
  const auto is_near = [&](const Backward& each) { return each.begin - pile.ordinal < kLongestForwardSearched; };
  if (!is_near(later[0]) || !later[0].has_ops()) return true;
  const auto last = std::find_if(later.rbegin(), later.rend(), is_near);
  const ValueGraph graph(process, pile.ordinal, last->begin);
  std::vector<NodeId> losses;
  for (const Backward& backward : later) std::ranges::copy(graph.losses(backward), std::back_inserter(losses));
  const std::vector<bool> live = graph.ancestors(losses, true);
  for (NodeId id = 0; id < live.size(); ++id) {
    const bool is_before_backward = graph.node(id).ordinal < later[0].begin;
    if (live[id] && is_before_backward && graph.node(id).stack == pile.stack) return true;
  }
  return false;
}

StackId call_of_model(const Code& code, StackId stack) {
  while (is_in_forward(code, code.caller(stack)) || code.call(stack).is(FrameRole::Forward)) stack = code.caller(stack);
  return stack;
}

UnusedPile examine_pile(const Process& process, const GraphPile& pile) {
  UnusedPile fault{pile, call_of_model(process.code, pile.stack)};
  const Ordinal start = process.after_backwards(pile.next_backward);
  std::vector<Ordinal> reads;
  process.trace.visit(std::max(start, pile.ordinal - std::min(pile.ordinal, kLongestForwardSearched)), pile.ordinal,
                      [&](Ordinal ordinal, const Event& event) {
                        if (event.kind == Kind::Op && event.stack == pile.stack &&
                            std::ranges::count(event.inputs, pile.leaf, &Operand::id) > 0)
                          reads.push_back(ordinal);
                      });
  if (reads.size() < kRoundsCompared) return fault;
  const Ordinal first = reads[reads.size() - kRoundsCompared];
  const ValueGraph graph(process, first, pile.ordinal);
  fault.chain = find_chain(graph, reads.back());
  if (fault.chain) return fault;
  // The search ends inside a forward: what comes after it is the making of the next call's arguments.
  Ordinal last = pile.ordinal;
  for (const ValueNode& node : graph.nodes()) last = is_in_forward(process.code, node) ? node.ordinal : last;
  fault.stores = find_stores(ValueGraph(process, first, last), fault.model_called_at, fault.model_called_at);
  return fault;
}

}  // namespace

RuleResult find_unused_pile(const Job&, const Process& process) {
  // A run that was cut off may have been on its way to a backward.
  const bool may_go_on = ending_of(process) != Ending::Finished && !process.optimizers.empty();
  uint64_t largest_used = 0;
  const GraphPile* largest = nullptr;
  for (const GraphPile& pile : process.piles) {
    if (is_used(process, pile) || (may_go_on && process.backwards.empty())) {
      largest_used = std::max(largest_used, pile.graphs);
    } else if (pile.is_growing() && (largest == nullptr || pile.graphs > largest->graphs)) {
      largest = &pile;
    }
  }
  RuleResult result;
  if (largest != nullptr && largest->graphs >= kTimesUsedPile * largest_used &&
      (process.backwards.empty() || largest->graphs >= kFewestBesideTraining))
    result.add(process, describe(process, examine_pile(process, *largest)), {.stop_by_step = kAnyStep});
  return result;
}

}  // namespace gradblame
