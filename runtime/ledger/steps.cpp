// Opens and closes audits, and sketches what each optimizer reads.
#include "runtime/core/stacks.h"
#include "runtime/ledger/audits.h"
#include "runtime/ledger/journal.h"
#include "runtime/ledger/key.h"
#include "runtime/ledger/ledger.h"
#include "runtime/observers/light.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace ledger {
namespace {

struct Schedule {
  uint64_t rounds = 0;
  bool is_wanted = false, has_told_key = false;
};

void add_mark(Session& session, AuditRole role, bool follows_change = false) {
  Draft draft;
  draft.add({.role = role, .subject = follows_change ? 1U : 0U});
  draft.commit(session);
}

void close_audit(Session& session) {
  if (has_open_audit.exchange(false)) add_mark(session, AuditRole::End);
  session.table<Journal>().write_out(session);
  session.table<Journal>() = {};
}

void follow_schedule(Session& session, bool follows_change = false) {
  auto& schedule = session.table<Schedule>();
  const bool is_wanted = session.table<Audits>().decide(session.table<Rounds>());
  const bool was_wanted = std::exchange(schedule.is_wanted, is_wanted);
  if (was_wanted && !is_wanted) close_audit(session);
  if (!is_wanted || (was_wanted && !follows_change)) return;
  if (!std::exchange(schedule.has_told_key, true))
    session.writer().set_property(trace::kKeyFingerprint, Key::of_user().fingerprint());
  has_open_audit = true;
  add_mark(session, AuditRole::Begin, follows_change);
}

void add_applied(uint32_t optimizer, Tensors held, Tensors partial) {
  Draft draft;
  for (const c10::TensorImpl* each : held) {
    const bool is_partial = std::ranges::count(partial, each) > 0;
    add_gradient(
        draft, each,
        {.role = AuditRole::Applied, .flags = is_partial ? audit_flag::kPartial : uint8_t{0}, .subject = optimizer});
  }
  draft.commit();
}

}  // namespace

void note_optimizer(Session& session, uint32_t optimizer) {
  if (!values::are_checked()) return;
  session.table<Audits>().note_built(optimizer, session.table<Rounds>());
  follow_schedule(session);
}

void begin_backward(Session& session, StackId stack) {
  auto& journal = session.table<Journal>();
  ++journal.backward;
  journal.backward_stack = stack;
  journal.has_read = journal.has_weight_write = false;
  // A step that began without a closure has either raised, or runs backwards of its own.
  for (OpenStep& step : journal.steps) step = {step.optimizer, true};
}

void end_backward(Session& session) {
  if (!values::are_checked()) return;
  session.table<Habits>().end_backward(!Light::skips_ops());
  session.table<Audits>().note_backward();
  follow_schedule(session);
}

void finish() { with_session(close_audit); }

}  // namespace ledger

bool is_step_audited() { return ledger::is_auditing(); }

void audit_before_update(uint32_t optimizer, Tensors held, Tensors partial, bool is_read_late) {
  if (!ledger::is_auditing()) return;
  with_session([&](Session& session) {
    std::vector<ledger::OpenStep>& steps = session.table<ledger::Journal>().steps;
    std::erase_if(steps, [&](const ledger::OpenStep& each) { return each.optimizer == optimizer; });
    steps.push_back({optimizer, is_read_late});
  });
  if (!is_read_late) ledger::add_applied(optimizer, held, partial);
}

void audit_after_update(uint32_t optimizer, Tensors held, Tensors partial) {
  if (!ledger::is_auditing()) return;
  ledger::add_applied(optimizer, held, partial);
  with_session([&](Session& session) {
    std::vector<ledger::OpenStep>& steps = session.table<ledger::Journal>().steps;
    steps.erase(std::ranges::find(steps, optimizer, &ledger::OpenStep::optimizer), steps.end());
  });
}

void audit_next_step(uint32_t optimizer, Tensors held) {
  if (!values::are_checked()) return;
  const bool was_auditing = ledger::is_auditing();
  with_session([&](Session& session) {
    const Rounds& rounds = session.table<Rounds>();
    const bool ends_round = std::exchange(session.table<ledger::Schedule>().rounds, rounds.count()) != rounds.count();
    const bool has_new_habits = ends_round && session.table<Habits>().end_round();
    ledger::follow_schedule(session, session.table<Audits>().note_step(optimizer, rounds, has_new_habits));
  });
  if (ledger::is_auditing()) {
    ledger::Draft draft;
    for (const c10::TensorImpl* each : held) ledger::add_gradient(draft, each, {.subject = optimizer});
    draft.commit();
    with_session([](Session& session) { session.table<ledger::Journal>().write_out(session); });
  }
  if (was_auditing) values::exchange();
  if (was_auditing && !ledger::is_auditing()) batches::forget_positions();
}

}  // namespace gradblame::runtime
