// Records optimizers and their steps, and hands each step to those who read its values.
#include "runtime/steps.h"

#include "runtime/core/stacks.h"
#include "runtime/ledger/ledger.h"
#include "runtime/metrics/metrics.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/rounds.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

struct Rates {
  std::unordered_map<uint32_t, uint64_t> exponents;  // By optimizer, as last told.
};

// Only a change by about a factor of two is told, so that steps still repeat.
void record_rate(Session& session, uint32_t optimizer, double rate) {
  if (!(rate >= 0) || std::isinf(rate)) return;
  const uint64_t exponent = rate == 0 ? 0 : std::ilogb(rate) + trace::kExponentBias;
  const auto [told, is_new] = session.table<Rates>().exponents.try_emplace(optimizer, exponent);
  if (std::exchange(told->second, exponent) != exponent || is_new)
    session.emit({.kind = Kind::Rate, .subject = optimizer, .value = exponent});
}

}  // namespace

Ordinal record_optimizer(Session& session, Kind kind, uint32_t optimizer, std::string_view name, Tensors held,
                         Tensors at_zero_rate, uint32_t flags) {
  Event event{.kind = kind,
              .flags = flags,
              .stack = current_stack(session),
              .name = session.intern(name),
              .subject = optimizer};
  if (kind == Kind::Step) session.table<Rounds>().note_step();
  event.inputs.reserve(held.size());
  for (c10::TensorImpl* tensor : held) {
    event.inputs.push_back(identify_lasting(session, tensor));
    if (kind == Kind::Optimizer) session.table<Identities>().entry(tensor).optimizer = optimizer;
    if (compat::gradient_of(tensor) != nullptr) event.inputs.back().flags |= Operand::kGradient;
    if (at_zero_rate.empty() || at_zero_rate[0] != tensor) continue;
    event.inputs.back().flags |= Operand::kZeroRate;
    at_zero_rate = at_zero_rate.subspan(1);
  }
  const Ordinal ordinal = session.emit(event);
  if (kind == Kind::Optimizer && values::are_checked()) {
    ledger::note_optimizer(session, optimizer);
    snapshots::follow_schedule(session);
  }
  return ordinal;
}

bool is_step_sketched() { return ledger::is_auditing() || snapshots::is_step_taken(); }

void before_update(const Update& update) {
  if (!values::are_checked()) return;
  ledger::before_update(update);
  snapshots::before_update(update);
  metrics::before_update(update);
}

void after_update(const Update& update) {
  if (!values::are_checked()) return;
  ledger::after_update(update);
  snapshots::after_update(update);
}

void record_step(const FinishedStep& step) {
  Ordinal event = 0;
  with_session([&](Session& session) {
    record_rate(session, step.optimizer, step.rate.plain);
    event = record_optimizer(session, Kind::Step, step.optimizer, step.name, step.held, step.at_zero_rate,
                             step.in_engine.empty() ? 0 : flag::kByEngine);
  });
  if (event == 0 || !values::are_checked()) return;
  metrics::end_step(step);
  snapshots::end_step(step, event);
  ledger::next_step(step.optimizer, step.held);
  values::read_stepped_weights(step.optimizer, event, step.held, step.in_engine);
}

}  // namespace gradblame::runtime
