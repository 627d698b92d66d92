#include "analyzer/model/loop_skipper.h"

#include "trace/loops.h"

namespace gradblame {
namespace {

// Copying the state costs about as much as a turn, so a loop that stays unsteady is looked at only now and then.
constexpr uint64_t kTurnsWatched = 24, kWatchInterval = 512;

// An optimizer that steps alone, and has made fewer steps than another, does not count the steps until it has caught
// up.
bool is_catching_up(const Totals& from, const Totals& to) {
  return std::ranges::any_of(to.optimizers, [&](const auto& each) {
    return each.second.steps - from.optimizers.at(each.first).steps > to.step_count - from.step_count;
  });
}

// Whether the two periods that have settled last are there to go on from.
template <class Element>
bool can_repeat(Folded<Element>& sequence, const Unsettled<Element>& from, const Unsettled<Element>& to) {
  const size_t period = to.size - from.size, needed = 2 * period + to.elements.size();
  if (sequence.last_stored().size() < needed) return false;
  const std::span<const Element> settled = sequence.last_stored().last(needed);
  for (size_t index = 0; index < period; ++index) {
    Element expected = settled[index];
    advance(expected, settled[index], settled[index + period], 1);
    if (expected != settled[index + period]) return false;
  }
  return true;
}

template <class Element>
void repeat(Folded<Element>& sequence, const Unsettled<Element>& from, const Unsettled<Element>& to, uint64_t turns) {
  const std::span<Element> unsettled = sequence.last_stored().last(to.elements.size());
  for (size_t index = 0; index < unsettled.size(); ++index)
    advance(unsettled[index], from.elements[index], to.elements[index], turns);
  sequence.repeat(to.size - from.size, turns, unsettled.size());
}

}  // namespace

template <class Visit>
void LoopSkipper::for_each_sequence(Visit visit) {
  visit(process_.backwards, &AfterTurn::backwards);
  visit(process_.steps, &AfterTurn::steps);
  visit(process_.reductions, &AfterTurn::reductions);
  visit(process_.collectives, &AfterTurn::collectives);
  visit(process_.old_graphs, &AfterTurn::old_graphs);
}

void LoopSkipper::note_turn() {
  AfterTurn now{process_, state_};
  for_each_sequence([&](auto& sequence, auto member) {
    const size_t edited = sequence.take_oldest_edited();
    const size_t first = turns_.empty() ? sequence.size() : std::min(edited, (turns_.back().*member).size);
    now.*member = {sequence.size(), {sequence.from(first), sequence.end()}};
  });
  if (turns_.size() == trace::kTurnsRead) turns_.pop_front();
  turns_.push_back(std::move(now));
}

bool LoopSkipper::skips(uint64_t turns_done, uint64_t turns_left) {
  if (turns_done % kWatchInterval >= kTurnsWatched) return false;
  if (turns_done % kWatchInterval == 0) turns_.clear();
  note_turn();
  // What is unsettled is not known before a turn has been watched.
  if (turns_done % kWatchInterval < trace::kTurnsRead || !is_steady(turns_[0], turns_[1], turns_[2])) return false;
  const AfterTurn &from = turns_[1], &to = turns_[2];
  bool is_possible = !is_catching_up(from.totals, to.totals);
  for_each_sequence(
      [&](auto& sequence, auto member) { is_possible &= can_repeat(sequence, from.*member, to.*member); });
  if (!is_possible) return false;
  advance<Totals>(process_, from.totals, to.totals, turns_left);
  advance(state_, from.state, to.state, turns_left);
  for_each_sequence([&](auto& sequence, auto member) { repeat(sequence, from.*member, to.*member, turns_left); });
  return true;
}

}  // namespace gradblame
