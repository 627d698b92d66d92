#include "analyzer/ledger/gradient_flow.h"

#include <cmath>

namespace gradblame::ledger {
namespace {

using trace::AuditEntry;
using trace::AuditRole;
namespace audit_flag = trace::audit_flag;

template <class Item>
std::vector<Item> united(const std::vector<Item>& one, const std::vector<Item>& other) {
  std::vector<Item> both;
  std::set_union(one.begin(), one.end(), other.begin(), other.end(), std::back_inserter(both));
  return both;
}

Backwards without(const Backwards& all, const Backwards& some) {
  Backwards rest;
  std::set_difference(all.begin(), all.end(), some.begin(), some.end(), std::back_inserter(rest));
  return rest;
}

bool is_unchanged(const Sketch& before, const Sketch& after) {
  return before.numbers == after.numbers || !before.is_usable() || !after.is_usable();
}

// An optimizer may keep its momentum in the .grad. One that unscales there leaves far less.
bool is_decayed(const Sketch& left, const Sketch& applied) {
  constexpr double kLeastDecay = 0.1, kMostDecay = 0.999;
  const std::vector<double> factors = factors_of(left, std::array{&applied});
  return !factors.empty() && factors[0] > kLeastDecay && factors[0] < kMostDecay;
}

}  // namespace

bool Change::divides_by_count() const {
  constexpr double kWide = 5e-7, kNarrow = 2e-3;  // How well the factor of one product is known.
  return is_scaling() && factor > 0 && is_whole_number(1 / factor, after.is_narrow ? kNarrow : kWide);
}

bool Change::has_factor() const { return std::abs(factor - 1) > std::max(before.tolerance(), after.tolerance()); }

void GradientFlow::add(const AuditEntry& entry) {
  if (entry.role == AuditRole::Arrival) add_arrival(entry);
  if (entry.role == AuditRole::State) add_state(entry);
  if (entry.role == AuditRole::Write) write_ = entry;
  if (entry.role == AuditRole::Replace) replacement_ = entry;
  if (entry.role == AuditRole::Exchange) add_exchange(entry);
  if (entry.role == AuditRole::Applied) add_applied(entry);
}

// A reentrant checkpoint gives a parameter several gradients in one backward.
void GradientFlow::add_arrival(const AuditEntry& entry) {
  const uint32_t backward = process_->backward_before(entry.at - 1);
  if (backward == kNone) return;
  if (arrivals_.size() > arrivals_taken_in_ && arrivals_.back().arrival.backward == backward) {
    arrivals_.back().arrival.sketch += Sketch::of(entry);
    return;
  }
  arrivals_.push_back({{backward, Sketch::of(entry)}, entry.at});
  if (before_backward_ && before_backward_->first == backward) arrivals_.back().found = before_backward_->second;
}

void GradientFlow::add_state(const AuditEntry& entry) {
  const Sketch found = Sketch::of(entry);
  if (write_ && write_->buffer == entry.buffer) return finish_write(*std::exchange(write_, std::nullopt), found);
  const bool follows_step = entry.role == AuditRole::State && entry.subject != 0;
  if (follows_step) {
    // What the optimizer itself did to it is no change of the loop's.
    optimizers_[entry.subject].left = found;
    Held left = buffers_[gradient_];
    if (left.contents.empty() || found.is_zero())
      left = {.contents = found.is_zero() ? Backwards() : Backwards{kUnknownBackward}};
    applied_ = united(applied_, left.contents);
    left.sketch = found;
    buffers_[gradient_ = entry.buffer] = std::move(left);
    replacement_.reset();
  } else if (entry.has(audit_flag::kIsGrad)) {
    find_gradient(entry, found);
  } else {
    find_buffer(buffers_[entry.buffer], found, entry.at);
  }
}

void GradientFlow::find_gradient(const AuditEntry& entry, const Sketch& found) {
  const uint32_t running = entry.has(audit_flag::kBeforeBackward) ? process_->backward_before(entry.at - 1) : kNone;
  // Under FSDP a gradient arrives at the gathered weight before anything touches the shard's.
  const bool has_arrived = arrivals_.size() > arrivals_taken_in_ && arrivals_.back().arrival.backward == running;
  if (running != kNone) before_backward_ = {running, found};
  if (has_arrived) arrivals_.back().found = found;
  const std::optional<AuditEntry> replacement = std::exchange(replacement_, std::nullopt);
  const trace::BufferId earlier = std::exchange(gradient_, entry.buffer);
  if (const size_t count = arrivals_.size() - arrivals_taken_in_ - (has_arrived ? 1 : 0); count > 0) {
    Held gradient = buffers_[earlier];
    take_in_arrivals(gradient, found, count);
    buffers_[entry.buffer] = std::move(gradient);
  } else if (earlier == entry.buffer) {
    find_buffer(buffers_[earlier], found, entry.at);
  } else {
    const bool was_spent = is_applied(buffers_[earlier]);
    Change change{.kind = found.is_zero() ? Change::Kind::Cleared : Change::Kind::Assigned,
                  .at = replacement ? replacement->at : entry.at,
                  .stack = replacement ? replacement->stack : 0,
                  .before = buffers_[earlier].sketch,
                  .after = found};
    if (entry.buffer == 0) buffers_[0] = {};
    Held& assigned = buffers_[entry.buffer];
    find_buffer(assigned, found, change.at);
    change.is_spent = was_spent;
    change.lost = without(buffers_[earlier].contents, assigned.contents);
    if (change.before.size == 0 || (change.before.is_zero() && found.is_zero())) return;
    if (!found.is_zero()) assigned.path.push_back(changes_.size());
    changes_.push_back(std::move(change));
  }
}

void GradientFlow::take_in_arrivals(Held& gradient, const Sketch& found, size_t count) {
  note_added_to(gradient);
  if (gradient.sketch.size == 0) gradient.sketch = Sketch::zero();
  const std::span<const TimedArrival> arrived = std::span(arrivals_).subspan(arrivals_taken_in_, count);
  arrivals_taken_in_ += count;
  for (const TimedArrival& each : arrived) {
    gradient.sketch += each.arrival.sketch;
    gradient.contents = united(gradient.contents, {each.arrival.backward});
  }
  if (!is_near(gradient.sketch, found, found.tolerance()) && gradient.sketch.is_usable() && found.is_usable()) {
    const Backward& backward = process_->backwards[arrived.back().arrival.backward];
    // An engine takes the gradients away, and gives the optimizer others.
    record({.kind = Change::Kind::InBackward,
            .at = arrived.back().at,
            .stack = backward.stack,
            .before = gradient.sketch,
            .after = found},
           gradient, found.is_zero() ? Backwards() : gradient.contents, gradient.path);
  }
  gradient.sketch = found;
}

void GradientFlow::find_buffer(Held& held, const Sketch& found, Ordinal at) {
  if (const std::optional<size_t> collective = std::exchange(held.in_flight, std::nullopt)) {
    changes_[*collective].after = found;
  } else if (held.sketch.size == 0) {
    if (!found.is_zero() && held.contents.empty()) held.contents = {kUnknownBackward};
  } else if (!is_unchanged(held.sketch, found)) {
    apply({.at = at}, held, {}, found);
  }
  held.sketch = found;
}

void GradientFlow::finish_write(const AuditEntry& write, const Sketch& after) {
  std::vector<Held*> sources;
  sources.reserve(write.sources.size());
  for (const trace::BufferId source : write.sources) sources.push_back(&buffers_[source]);
  apply({.at = write.at, .stack = write.stack, .op = process_->trace.text(write.name)}, buffers_[write.buffer], sources,
        after);
}

void GradientFlow::add_exchange(const AuditEntry& entry) {
  Held& target = buffers_[entry.buffer];
  const Held source = entry.sources.empty() ? target : buffers_[entry.sources[0]];
  record({.kind = Change::Kind::Exchanged,
          .at = entry.at,
          .stack = entry.stack,
          .op = process_->trace.text(entry.name),
          .before = source.sketch},
         target, source.contents, source.path);
  target.in_flight = changes_.size() - 1;
}

// Takes the simplest that fits: a multiple of one tensor, or else a sum of all.
void GradientFlow::apply(Change change, Held& target, std::vector<Held*> sources, const Sketch& after) {
  for (const Held* source : sources) {
    if (!source->path.empty()) changes_[source->path.back()].is_used = true;
  }
  std::vector<Held*> terms = std::move(sources);
  if (target.sketch.size != 0) terms.insert(terms.begin(), &target);
  std::erase_if(terms, [](const Held* each) { return each->sketch.is_zero(); });
  change.after = after;
  change.is_spent = is_applied(target) && (&target == &buffers_[gradient_] || &target == &buffers_[last_applied_]);
  if (after.is_zero() || terms.empty()) {
    change.kind = !after.is_zero() ? Change::Kind::NotLinear
                  : terms.empty()  ? Change::Kind::Scaled
                                   : Change::Kind::Cleared;
    change.before = target.sketch;
    return record(std::move(change), target, after.is_zero() ? Backwards() : Backwards{kUnknownBackward}, {});
  }
  const auto is_multiple = [&](const Held* each) { return !factors_of(after, std::array{&each->sketch}).empty(); };
  if (const auto only = std::ranges::find_if(terms, is_multiple); only != terms.end() && after.is_telling())
    terms = {*only};
  std::ranges::stable_sort(terms, std::greater(),
                           [&](const Held* each) { return std::pair(each == &target, each->contents.size()); });
  std::vector<const Sketch*> sketches;
  Backwards contents;
  std::vector<size_t> path;
  for (const Held* each : terms) {
    sketches.push_back(&each->sketch);
    const Backwards added = without(each->contents, {kUnknownBackward});
    change.adds_again = change.adds_again || without(added, contents).size() < added.size();
    contents = united(contents, each->contents);
    path = united(path, each->path);
  }
  const std::vector<double> factors = factors_of(after, sketches);
  change.is_in_place = terms[0] == &target;
  change.kind = factors.empty()      ? Change::Kind::NotLinear
                : terms.size() > 1   ? Change::Kind::Added
                : change.is_in_place ? Change::Kind::Scaled
                                     : Change::Kind::Copied;
  change.before = terms[0]->sketch;
  change.scaled = terms[0]->contents;
  change.factor = factors.empty() ? after.length() / change.before.length() : factors[0];
  if (change.kind == Change::Kind::Added && change.is_in_place) note_added_to(target);
  // Numbers from a tensor that is not followed, such as a flat one, may have come in.
  if (factors.empty()) contents = united(contents, {kUnknownBackward});
  record(std::move(change), target, std::move(contents), std::move(path));
}

void GradientFlow::record(Change change, Held& target, Backwards contents, std::vector<size_t> path) {
  change.lost = without(target.contents, contents);
  path.push_back(changes_.size());
  target = {change.after, std::move(contents), change.after.is_zero() ? std::vector<size_t>() : std::move(path)};
  changes_.push_back(std::move(change));
}

void GradientFlow::note_added_to(const Held& held) {
  for (auto index = held.path.rbegin(); index != held.path.rend() && changes_[*index].is_in_place; ++index)
    changes_[*index].is_added_to = true;
}

bool GradientFlow::is_applied(const Held& held) const {
  return !held.contents.empty() && without(held.contents, applied_).empty();
}

void GradientFlow::add_applied(const AuditEntry& entry) {
  add_state(entry);
  const Held& held = buffers_[last_applied_ = entry.buffer];
  if (!entry.has(audit_flag::kIsGrad)) applied_ = united(applied_, held.contents);
  for (const size_t index : held.path) changes_[index].is_used = true;
  optimizers_[entry.subject].reading = {entry.buffer != 0 ? Sketch::of(entry) : Sketch(), entry.flags, entry.part,
                                        held};
}

SteppedGradient GradientFlow::take_step(uint32_t optimizer, Ordinal begin) {
  OfOptimizer& own = optimizers_[optimizer];
  const Reading reading = std::exchange(own.reading, std::nullopt).value_or(Reading());
  SteppedGradient stepped{
      .applied = reading.sketch, .flags = reading.flags, .part = reading.part, .contents = reading.held.contents};
  const auto first =
      std::ranges::partition_point(arrivals_, [&](const TimedArrival& each) { return each.at <= begin; });
  for (auto each = first; each != arrivals_.end(); ++each) stepped.arrivals.push_back(each->arrival);
  for (size_t index = 0; index < changes_.size(); ++index) {
    if (changes_[index].at <= begin) continue;
    stepped.changes.push_back(changes_[index]);
    stepped.changes.back().is_on_path = std::ranges::count(reading.held.path, index) > 0;
  }
  std::ranges::stable_sort(stepped.changes, {}, &Change::at);
  const Sketch found = first != arrivals_.end() ? first->found.value_or(Sketch()) : Sketch();
  const Sketch previous = own.applied.value_or(own.left.value_or(Sketch()));
  stepped.carries_step = !found.has_values() || !factors_of(found, std::array{&previous}).empty();
  stepped.carried = stepped.carries_step ? previous : found;
  stepped.starts_uncleared = own.left && found.has_values() && is_near(found, *own.left, kWideTolerance) &&
                             !(own.applied && is_decayed(*own.left, *own.applied));
  own.applied = reading.sketch;
  own.left.reset();
  return stepped;
}

}  // namespace gradblame::ledger
