// A term of the loss is computed from trainable parameters and gives none of them a gradient, while other terms do.
#include <set>

#include "analyzer/rules/loop/term_search.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// What is dead only in an early stage is a warm-up, so the search stays near the end of the run.
constexpr size_t kRecentBackwardsSearched = 256, kMostForwards = 8;

bool has_whole_forward(const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  const bool has_ops = backward.has_ops() && (index == 0 || process.backwards[index - 1].has_ops());
  return has_ops && backward.completed() && backward.accumulates() && backward.reached != 0;
}

// The latest backward of each kind of forward, latest first.
std::vector<size_t> sampled_backwards(const Process& process, RuleResult& result) {
  std::vector<size_t> chosen;
  std::set<std::pair<StackId, Ordinal>> kinds;
  for (size_t index = process.backwards.size(), searched = 0; index-- > 0 && searched < kRecentBackwardsSearched;) {
    if (!has_whole_forward(process, index)) continue;
    ++searched;
    const Backward& backward = process.backwards[index];
    const Ordinal length = backward.begin - std::min(process.after_backwards(index), backward.begin);
    if (length > kLongestForwardSearched) {
      if (searched == 1) result.skip("loss terms, in so long a forward");
    } else if (kinds.emplace(backward.stack, backward.work_before).second) {
      if (!result.is_within(kinds.size(), kMostForwards, "loss terms, in kinds of forward")) break;
      chosen.push_back(index);
    }
  }
  return chosen;
}

// The step from which it is dead in every backward at that line; 0 if that is the first, or it comes and goes.
uint64_t first_dead_step(const Process& process, const DeadTerm& term) {
  std::vector<size_t> alike;
  for (size_t index = 0; index <= term.backward; ++index) {
    if (process.backwards[index].stack == process.backwards[term.backward].stack && has_whole_forward(process, index))
      alike.push_back(index);
  }
  const auto is_alive = [&](size_t index) {
    std::set<StackId> alive;
    const auto is_it = [&](const DeadTerm& each) { return each.cut.cause.site.is_on_line_of(term.cut.cause.site); };
    return std::ranges::none_of(search_terms(process, index, alive).found, is_it);
  };
  if (alike.size() < 3 || !is_alive(alike[0]) || !is_alive(alike[1]) || is_alive(alike.end()[-2])) return 0;
  return process.backwards[*std::ranges::partition_point(alike, is_alive)].step;
}

RuleResult find_dead_terms(const Job&, const Process& process) {
  if (process.steps.empty()) return {};
  RuleResult result;
  std::set<StackId> alive;
  std::set<std::string> told;
  for (const size_t backward : sampled_backwards(process, result)) {
    DeadTerms terms = search_terms(process, backward, alive);
    if (result.is_within(terms.suspects, kMostTermsTraced, "constant terms of a loss")) result.cover("loss terms");
    for (DeadTerm& term : terms.found) {
      if (told.insert(term.cut.cause.site.brief()).second) term.from_step = first_dead_step(process, term);
      result.add(process, describe(process, term),
                 {.stop_by_step = process.backwards[backward].step + 1, .same_line = true});
    }
  }
  return result;
}

}  // namespace

template <>
RuleResult check<FindingKind::DeadLossTerm>(const Job& job) {
  return job.hides_training() ? RuleResult{} : on_each_kind_of_rank(job, "loss terms", find_dead_terms);
}

}  // namespace gradblame
