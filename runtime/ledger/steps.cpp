// Opens and closes audits, and sketches what each optimizer reads.
#include "runtime/core/stacks.h"
#include "runtime/ledger/audits.h"
#include "runtime/ledger/journal.h"
#include "runtime/ledger/key.h"
#include "runtime/ledger/ledger.h"
#include "runtime/observers/light.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::ledger {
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

void add_applied(const Update& update) {
  Draft draft;
  for (const c10::TensorImpl* each : update.held) {
    const bool is_partial = std::ranges::count(update.partial, each) > 0;
    add_gradient(draft, each,
                 {.role = AuditRole::Applied,
                  .flags = is_partial ? audit_flag::kPartial : uint8_t{0},
                  .subject = update.optimizer});
  }
  draft.commit();
}

}  // namespace

void note_optimizer(Session& session, uint32_t optimizer) {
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

void before_update(const Update& update) {
  if (!is_auditing()) return;
  with_session([&](Session& session) {
    std::vector<OpenStep>& steps = session.table<Journal>().steps;
    std::erase_if(steps, [&](const OpenStep& each) { return each.optimizer == update.optimizer; });
    steps.push_back({update.optimizer, update.is_read_late});
  });
  if (!update.is_read_late) add_applied(update);
}

void after_update(const Update& update) {
  if (!is_auditing()) return;
  add_applied(update);
  with_session([&](Session& session) {
    std::vector<OpenStep>& steps = session.table<Journal>().steps;
    steps.erase(std::ranges::find(steps, update.optimizer, &OpenStep::optimizer), steps.end());
  });
}

void next_step(uint32_t optimizer, Tensors held) {
  const bool was_auditing = is_auditing();
  with_session([&](Session& session) {
    const Rounds& rounds = session.table<Rounds>();
    const bool ends_round = std::exchange(session.table<Schedule>().rounds, rounds.count()) != rounds.count();
    const bool has_new_habits = ends_round && session.table<Habits>().end_round();
    follow_schedule(session, session.table<Audits>().note_step(optimizer, rounds, has_new_habits));
  });
  if (is_auditing()) {
    Draft draft;
    for (const c10::TensorImpl* each : held) add_gradient(draft, each, {.subject = optimizer});
    draft.commit();
    with_session([](Session& session) { session.table<Journal>().write_out(session); });
  }
  if (was_auditing) values::exchange();
  if (was_auditing && !is_auditing()) batches::forget_positions();
}

}  // namespace gradblame::runtime::ledger
