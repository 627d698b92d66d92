// Writes a step's numbers, once a device has sent them.
#include "runtime/metrics/metrics.h"
#include "runtime/observers/rounds.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace metrics {
namespace {

struct StepCounts {
  std::unordered_map<uint32_t, uint32_t> by_optimizer;
};

std::optional<float> sum_of(const std::vector<Loss>& losses) {
  double sum = 0;
  for (const auto& [scaled, scale] : losses) {
    if (!scaled.is_known()) return std::nullopt;
    sum += scaled.number() / (scale.is_known() ? scale.number() : 1);
  }
  return losses.empty() ? std::nullopt : std::optional(static_cast<float>(sum));
}

void fill_in_norms(trace::StepNumbers& numbers, const StepNorms& norms) {
  const std::optional<float> before = norms.before ? norms.before->value() : std::nullopt;
  std::optional<float> after = norms.after ? norms.after->value() : std::nullopt;
  if (before && norms.limit) after = std::min(*before, static_cast<float>(*norms.limit));
  numbers.norm = before ? before : after;
  numbers.is_from_clip = before && norms.is_from_clip;
  if (before && after != before) numbers.clipped_norm = after;
}

Readings readings_of(const std::vector<Loss>& losses, const StepNorms& norms, const Reading& rate) {
  Readings late;
  const auto add = [&](const Reading& each) {
    if (!each.is_ready()) late.push_back(each);
  };
  add(rate);
  for (const Loss& each : losses) std::ranges::for_each(std::array{each.scaled, each.scale}, add);
  for (const std::optional<Norm>* norm : {&norms.before, &norms.after}) {
    if (!*norm) continue;
    std::ranges::for_each((*norm)->parts, add);
    add((*norm)->scale);
  }
  return late;
}

}  // namespace

Reading read(Number number) {
  if (number.tensor != nullptr) return read_number(numbers_of(number.tensor));
  return std::isnan(number.plain) ? Reading() : Reading(number.plain, 0);
}

void end_step(const FinishedStep& step) {
  StepNorms norms = take_norms(step);
  const Reading rate = read(step.rate);
  with_session([&](Session& session) {
    trace::StepNumbers numbers{step.optimizer, ++session.table<StepCounts>().by_optimizer[step.optimizer]};
    std::vector<Loss> losses = take_losses(session, step.optimizer);
    // Loading a distributed checkpoint makes a step on zeros, to create the optimizer's state.
    if (losses.empty() && session.table<Rounds>().count() == 0 && rate.is_zero()) return;
    Readings awaited = readings_of(losses, norms, rate);
    session.table<PendingReadings>().when_ready(
        session, std::move(awaited),
        [numbers, losses = std::move(losses), norms = std::move(norms), rate](Session& later, const Readings&) mutable {
          numbers.loss = sum_of(losses);
          fill_in_norms(numbers, norms);
          if (rate.is_known()) numbers.rate = static_cast<float>(rate.number());
          later.writer().add_numbers(numbers);
        });
  });
}

}  // namespace metrics

void record_own_count(uint32_t optimizer, Number steps) {
  if (!values::are_checked()) return;
  const Reading reading = metrics::read(steps);
  values::release_held();  // The step is about to count on.
  with_session([&](Session& session) {
    const uint32_t recorded = session.table<metrics::StepCounts>().by_optimizer[optimizer];
    session.table<PendingReadings>().when_ready(session, {reading}, [=](Session& later, const Readings& read) {
      const double count = read[0].number();
      if (count >= 0 && count < UINT32_MAX && (count > 0 || recorded > 0))
        later.emit(
            {.kind = Kind::Resumed, .subject = optimizer, .value = static_cast<uint64_t>(count), .other = recorded});
    });
  });
}

}  // namespace gradblame::runtime
