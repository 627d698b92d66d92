// Snapshots are taken in the rounds that are audited, and in those after a checkpoint, where another run may resume.
#include "runtime/ledger/audits.h"
#include "runtime/snapshots/entries.h"
#include "runtime/snapshots/followed_values.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace snapshots {
namespace {

constexpr uint64_t kRoundsWithOps = 2, kRoundsAfterCheckpoint = 2;
constexpr uint64_t kFirstCheckpoints = 16, kRoundsPerCheckpoint = 128;  // A program may save in every step.
constexpr uint64_t kMostBackwardsFollowed = 256;

struct Checkpoints {
  uint64_t count = 0;
  uint64_t last = 0;  // The round that it followed.
};

bool follows_checkpoint(Session& session, uint64_t round, uint64_t by_at_most) {
  const auto& checkpoints = session.table<Checkpoints>();
  return checkpoints.count > 0 && round > checkpoints.last && round <= checkpoints.last + by_at_most;
}

bool is_due(Session& session, uint64_t round) {
  return round > 0 && (Audits::is_scheduled(round) || follows_checkpoint(session, round, kRoundsAfterCheckpoint));
}

}  // namespace

void follow_schedule(Session& session) { follows_values = is_due(session, session.table<Rounds>().count() + 1); }

void end_backward(Session& session) {
  session.table<Snapshot>().gradients_for.clear();
  if (session.table<Rounds>().open_backwards() < kMostBackwardsFollowed || !follows_values.exchange(false)) return;
  session.table<Snapshot>() = {};
  session.table<FollowedValues>() = {};
}

bool is_step_taken() {
  bool is_taken = false;
  with_session([&](Session& session) {
    const Rounds& rounds = session.table<Rounds>();
    is_taken = values::are_checked() && is_due(session, rounds.count() + (rounds.open_backwards() > 0 ? 1 : 0));
  });
  return is_taken;
}

// Under --light, ops can be recorded again only from the end of a backward, and so from the round before.
bool wants_ops(Session& session) {
  const Rounds& rounds = session.table<Rounds>();
  return values::are_checked() && rounds.count() > 0 && rounds.open_backwards() < kMostBackwardsFollowed &&
         (are_values_followed() || is_due(session, rounds.count() + 2));
}

bool sketches_ops(Session& session) {
  const uint64_t round = session.table<Rounds>().count() + 1;
  return round <= kRoundsWithOps || follows_checkpoint(session, round, 1);
}

}  // namespace snapshots

void record_checkpoint() {
  with_session([](Session& session) {
    auto& checkpoints = session.table<snapshots::Checkpoints>();
    const uint64_t rounds = session.table<Rounds>().count();
    const bool can_afford = checkpoints.count < snapshots::kFirstCheckpoints + rounds / snapshots::kRoundsPerCheckpoint;
    if (!values::are_checked() || rounds == checkpoints.last || !can_afford) return;
    checkpoints = {checkpoints.count + 1, rounds};
    snapshots::follow_schedule(session);
  });
}

}  // namespace gradblame::runtime
