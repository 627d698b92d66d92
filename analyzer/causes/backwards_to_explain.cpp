#include "analyzer/causes/backwards_to_explain.h"

#include <set>

#include "analyzer/graph/value_graph.h"

namespace gradblame {
namespace {

constexpr size_t kAlwaysExplained = 4, kMostExplained = 64;
constexpr Ordinal kMostEventsSearched = 20'000'000;

// Takes those out of `unread` that a forward reads between the two events, and says whether there were any.
bool strike_off_reads(const Process& process, Ordinal first, Ordinal last, std::set<ParameterId>& unread) {
  const size_t before = unread.size();
  process.trace.visit(first, last, [&](Ordinal, const Event& event) {
    if (event.kind != Kind::Op && event.kind != Kind::Function) return;
    for (const Operand& input : event.inputs) {
      const Meaning* meaning = input.has(Operand::kLasting) ? process.meaning(input.id) : nullptr;
      if (meaning == nullptr || meaning->parameters.size() != 1 || !unread.contains(meaning->parameters[0])) continue;
      if (!event.has(flag::kGradOff) || event.has(flag::kInFunction) || is_in_forward(process.code, event.stack))
        unread.erase(meaning->parameters[0]);
    }
  });
  return unread.size() < before;
}

}  // namespace

BackwardsToExplain backwards_to_explain(const Process& process, Ordinal from, const ParameterList& unfed) {
  BackwardsToExplain chosen;
  std::set<ParameterId> unread(unfed.begin(), unfed.end());
  std::set<std::pair<StackId, ListId>> kinds;
  std::set<std::tuple<StackId, ListId, Ordinal>> forwards;
  Ordinal searched = 0;
  for (size_t index = 0; index < process.backwards.size() && chosen.saw_all; ++index) {
    const Backward& backward = process.backwards[index];
    const Ordinal start = process.after_backwards(index);
    if (backward.begin <= from || !backward.completed() || !backward.accumulates() || start > backward.begin ||
        (!backward.has_ops() && process.with_ops_like(index) != index))
      continue;
    const bool is_early = kinds.emplace(backward.stack, backward.reached).second && kinds.size() <= kAlwaysExplained;
    const bool is_searched =
        !unread.empty() && forwards.emplace(backward.stack, backward.reached, backward.work_before).second;
    searched += is_searched ? backward.begin - start : 0;
    const bool reads_more = is_searched && strike_off_reads(process, start, backward.begin, unread);
    if (is_early || reads_more) chosen.backwards.push_back(index);
    chosen.saw_all = searched <= kMostEventsSearched && chosen.backwards.size() < kMostExplained;
  }
  return chosen;
}

}  // namespace gradblame
