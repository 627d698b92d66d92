// Sketches what an optimizer reads and writes, and ends the snapshot with its step.
#include "runtime/metrics/metrics.h"
#include "runtime/snapshots/followed_values.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::snapshots {
namespace {

struct FrozenWeights {
  ska::flat_hash_set<trace::TensorId> sketched;
};

std::vector<c10::TensorImpl*> trained_among(Tensors held) {
  std::vector<c10::TensorImpl*> trained;
  std::ranges::copy_if(held, std::back_inserter(trained), [](const c10::TensorImpl* each) {
    return compat::requires_grad(each) || compat::gradient_of(each) != nullptr;
  });
  return trained;
}

void add_sketches(Tensors owners, SnapshotRole role, Tensors partial = {}, const Reading& scale = {}) {
  std::vector<OpenEntry> entries;
  for (c10::TensorImpl* owner : owners) {
    const c10::TensorImpl* tensor = role == SnapshotRole::Gradient ? compat::gradient_of(owner) : owner;
    if (tensor == nullptr) continue;
    const c10::TensorImpl* numbers = dense_numbers_of(tensor);
    std::shared_ptr<const ledger::Contents> contents;
    trace::TensorId id = 0;
    with_session([&](Session& session) {
      id = session.table<Identities>().describe(owner).id;
      if (numbers != nullptr) contents = session.table<ledger::Placements>().of_gradient(id, tensor, numbers);
    });
    // A sparse gradient must not be taken for none.
    if (!contents && tensor->numel_ > 0 && numbers == nullptr && !compat::is_subclass(tensor))
      entries.push_back({{.role = role, .parameter = id}});
    if (!contents) continue;
    const uint8_t flags = (contents->shards > 1 ? snapshot_flag::kShard : 0) |
                          (std::ranges::count(partial, owner) > 0 ? snapshot_flag::kPartial : 0);
    for (const Piece& piece : contents->pieces) {
      const SnapshotEntry entry{
          .role = role, .flags = flags, .parameter = piece.parameter, .part = ledger::position_of_corner(piece)};
      OpenEntry& added = entries.emplace_back(sketch_of(entry, numbers, piece));
      added.scale = scale;
      added.fill_in();
    }
  }
  values::release_held();  // The update is about to write to them.
  with_session(
      [&](Session& session) { std::ranges::move(entries, std::back_inserter(session.table<Snapshot>().entries)); });
}

}  // namespace

void note_frozen(Tensors parameters) {
  if (!are_values_followed()) return;
  std::vector<c10::TensorImpl*> frozen;
  with_session([&](Session& session) {
    std::ranges::copy_if(parameters, std::back_inserter(frozen), [&](const c10::TensorImpl* each) {
      const Identities::Entry* entry = session.table<Identities>().find(each);
      return entry != nullptr && entry->declared && !compat::requires_grad(each) &&
             session.table<FrozenWeights>().sketched.insert(entry->id).second;
    });
  });
  if (!frozen.empty()) add_sketches(frozen, SnapshotRole::Frozen);
}

void before_update(const Update& update) {
  if (!is_step_taken() && !(update.is_read_late && are_values_followed())) return;
  note_frozen(update.held);
  add_sketches(trained_among(update.held), SnapshotRole::Weight);
  if (!update.is_read_late)
    add_sketches(update.held, SnapshotRole::Gradient, update.partial, metrics::read(update.gradient_scale));
}

void after_update(const Update& update) {
  if (!is_step_taken()) return;
  if (update.is_read_late) add_sketches(update.held, SnapshotRole::Gradient, update.partial);
  add_sketches(trained_among(update.held), SnapshotRole::Updated);
}

void end_step(const FinishedStep& step, Ordinal event) {
  const bool is_taken = is_step_taken();
  with_session([&](Session& session) {
    auto& snapshot = session.table<Snapshot>();
    if (is_taken && !snapshot.entries.empty())
      snapshot.write_out(
          session, {.kind = Kind::Snapshot, .name = session.intern(step.settings), .subject = step.optimizer}, event);
    if (!snapshot.entries.empty()) snapshot = {};
    if (auto& followed = session.table<FollowedValues>(); !followed.values.empty()) followed = {};
    follow_schedule(session);
  });
}

}  // namespace gradblame::runtime::snapshots
