#include "analyzer/rules/values/unmoved.h"

#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

std::map<ParameterId, StackId> casts_of(const Process& process) {
  constexpr Ordinal kLongestSetUp = 2'000'000;
  std::map<ParameterId, StackId> casts;
  const Ordinal end = process.backwards.empty() ? process.trace.end() : process.backwards[0].begin;
  process.trace.visit(1, std::min(end, kLongestSetUp), [&](Ordinal, const Event& event) {
    const bool makes_copy =
        !event.inputs.empty() && !event.outputs.empty() && event.outputs[0].id != event.inputs[0].id;
    if (event.kind != Kind::Op || !makes_copy || !ops::has(process.trace.text(event.name), ops::Converts)) return;
    const Meaning* meaning = process.meaning(event.inputs[0].id);
    if (meaning == nullptr || !process.code.has_frame(event.stack, FrameRole::ModuleBase)) return;
    const std::vector<Call> calls = process.code.calls(event.stack);
    const auto own = std::ranges::find(calls, Origin::User, &Call::origin);
    const syntax::Expression line = own != calls.end() ? process.code.code_at(own->stack) : syntax::Expression();
    if (line.call(api::kCastingToHalf) != nullptr || line.argument(api::kDtype) != nullptr ||
        line.reads_attribute(api::kHalfTypes))
      casts[meaning->parameters[0]] = own->stack;
  });
  return casts;
}

}  // namespace

Unmoved::Unmoved(const Job& job) {
  for (const TrainedParameter& each : job.learning().parameters()) {
    others_move_ = others_move_ || each.ever(kMoved) == Seen::Yes;
    largest_gradient_ = std::max(largest_gradient_, each.history().gradient.highest);
  }
}

bool Unmoved::applies_to(const TrainedParameter& each) {
  return each.ever(kMoved) == Seen::No && each.had_usable_gradient() && each.history().steps() > 0 &&
         !each.process->backwards.back().is_non_finite();
}

NoUpdate Unmoved::explain(const TrainedParameter& each) {
  using enum NoUpdate::Reason;
  const bool is_scheduled = last_optimizer_of(each).scheduled_at != 0;
  if (each.history().has_rate.yes == 0) return {&each, is_scheduled && !others_move_ ? ZeroSchedule : ZeroRate};
  if (each.parameter().is_narrow()) return {&each, NarrowType, cast_of(*each.process, each.id)};
  return {&each, TooSmall};
}

// The gradient of a bias that cancels out is only rounding error. An engine's own copy is wider, and may move unseen.
bool Unmoved::is_harmless(const TrainedParameter& each) const {
  constexpr uint32_t kHalvingsToNoise = 12;
  if (!others_move_ || each.history().has_rate.yes == 0) return false;
  if (each.parameter().is_narrow()) return each.process->has_engine;
  return each.history().gradient.highest + kHalvingsToNoise <= largest_gradient_;
}

// A device may not have told yet of a move in the last steps.
bool Unmoved::is_too_early(const TrainedParameter& each) {
  const Answers& has_rate = each.history().has_rate;
  return has_rate.yes == 0 ? has_rate.no < kFewestAtZeroRate
                           : has_rate.yes < kFewestRoundedAway + each.process->values_lag;
}

// The rest of a warm-up lies beyond a run that was ended early.
bool Unmoved::may_be_warming_up(const TrainedParameter& each) {
  const Optimizer& optimizer = last_optimizer_of(each);
  const Trend& rate = optimizer.rate;
  const bool may_rise = rate.first == 0 ? optimizer.scheduled_at != 0 : rate.last > rate.first && rate.halvings() == 0;
  return each.process->ended_by != EndedBy::Itself && may_rise;
}

StackId Unmoved::cast_of(const Process& process, ParameterId id) {
  if (!casts_.contains(&process)) casts_[&process] = casts_of(process);
  return casts_[&process][id];
}

}  // namespace gradblame
