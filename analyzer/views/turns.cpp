#include "analyzer/views/turns.h"

#include <algorithm>
#include <set>

#include "analyzer/text/wording.h"
#include "analyzer/views/labels.h"

namespace gradblame {
namespace {

constexpr size_t kLongestRound = 3, kEarlierBackwards = 3;
constexpr Ordinal kMostContext = 100'000, kFarthestCause = 2'000'000;

// By backward. One that no step follows is taken to be like the last that reached the same parameters.
std::vector<uint32_t> next_optimizers(const Process& process) {
  std::vector<uint32_t> next;
  next.reserve(process.backwards.size());
  std::map<ListId, uint32_t> after;
  auto step = process.steps.begin();
  for (const Backward& backward : process.backwards) {
    while (step != process.steps.end() && step->ordinal < backward.begin) ++step;
    if (step != process.steps.end()) after[backward.reached] = step->optimizer;
    next.push_back(after[backward.reached]);
  }
  return next;
}

}  // namespace

Turns::Turns(const Process& process) {
  const std::vector<uint32_t> next = next_optimizers(process);
  std::map<StackId, std::set<uint32_t>> followers;
  for (size_t index = 0; index < next.size(); ++index) {
    if (next[index] != 0) followers[process.backwards[index].stack].insert(next[index]);
  }
  std::map<std::pair<StackId, uint32_t>, uint32_t> numbers;
  for (size_t index = 0; index < next.size(); ++index) {
    const StackId stack = process.backwards[index].stack;
    const uint32_t optimizer = followers[stack].size() > 1 ? next[index] : 0;
    const auto [known, is_new] = numbers.try_emplace({stack, optimizer}, static_cast<uint32_t>(turns.size()));
    if (is_new) turns.push_back({index, optimizer});
    turn.push_back(known->second);
  }
}

std::string turn_phrase(const Process& process, const Turns::Turn& turn) {
  if (turn.optimizer == 0) return {};
  const std::vector<std::string> held = process.names(process.list(process.optimizers.at(turn.optimizer).held));
  std::vector<std::string> folded = fold_names(held, parameter_names(process));
  for (std::string& name : folded) name = process.spoken(name);
  return "before the step of " + listed(folded, 2);
}

Round round_around(const Turns& turns, size_t backward) {
  const auto continues = [&](size_t index) { return turns.turn[index - 1] < turns.turn[index]; };
  Round round{backward, backward};
  const auto has_room = [&] { return round.last - round.first + 1 < kLongestRound; };
  while (round.first > 0 && has_room() && continues(round.first)) --round.first;
  while (round.last + 1 < turns.turn.size() && has_room() && continues(round.last + 1)) ++round.last;
  return round;
}

EventSpan span_of(const Process& process, Round round, Ordinal earliest) {
  const auto after = [&](size_t count) { return process.after_backwards(count); };
  // One forward may feed several backwards, so a few earlier ones come along where that is cheap.
  size_t first = round.first;
  const auto is_wanted = [&] {
    const Ordinal context = after(round.first) - after(first - 1);
    return (round.first - first < kEarlierBackwards && context < kMostContext) ||
           (earliest != 0 && earliest < after(first) && context < kFarthestCause);
  };
  while (first > 0 && is_wanted()) --first;
  const Backward& last = process.backwards[round.last];
  return {after(first), last.end != 0 ? last.end : process.trace.end()};
}

}  // namespace gradblame
