#include "runtime/observers/writes.h"

#include <algorithm>
#include <utility>

namespace gradblame::runtime {
namespace {

// A subclass's own storage is a dummy that its views do not share, so its version counter stands in.
c10::intrusive_ptr_target* memory_of(const c10::TensorImpl* tensor) {
  c10::StorageImpl* storage = compat::storage_of(tensor);
  if (storage != nullptr && !compat::is_subclass(tensor)) return storage;
  return compat::counter_of(tensor).get();
}

std::pair<uint64_t, uint64_t> byte_range(const c10::TensorImpl* tensor) {
  if (memory_of(tensor) != compat::storage_of(tensor)) return {0, UINT64_MAX};
  const c10::IntArrayRef sizes = compat::sizes_of(tensor), strides = compat::strides_of(tensor);
  int64_t span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return {0, 0};
    span += (sizes[axis] - 1) * strides[axis];
  }
  const uint64_t item = tensor->dtype().itemsize();
  const auto first = static_cast<uint64_t>(compat::offset_of(tensor));
  return {first * item, (first + static_cast<uint64_t>(span)) * item};
}

// A loop that writes many times must not push out the one write that came before it.
template <class List>
void forget_one(List& writes) {
  const auto repeated = std::find_if(writes.begin(), writes.end(), [&](const Writes::Write& write) {
    return std::any_of(&write + 1, std::as_const(writes).end(),
                       [&](const Writes::Write& later) { return later.stack == write.stack; });
  });
  writes.erase(repeated != writes.end() ? repeated : writes.begin());
}

}  // namespace

Writes::History& Writes::history(const c10::TensorImpl* tensor) {
  c10::intrusive_ptr_target* memory = memory_of(tensor);
  if (const auto known = histories_.find(memory); known != histories_.end()) return known->second;
  if (sweeps_.is_due()) sweep();
  sweeps_.note_new_entry();
  // The weak reference keeps the address from being reused. It does not keep the data.
  History& created = histories_[memory];
  auto borrowed = c10::intrusive_ptr<c10::intrusive_ptr_target>::reclaim(memory);
  created.memory = borrowed;
  borrowed.release();
  return created;
}

void Writes::sweep() {
  sweeps_.sweep(histories_, [](const History& history) { return history.memory.expired(); });
}

void Writes::end_backward() {
  if (sweeps_.is_due_after_backward()) sweep();
}

void Writes::add(Session& session, const c10::TensorImpl* tensor, Write write) {
  if (memory_of(tensor) == nullptr) return;
  note_moment();
  History& known = history(tensor);
  if (!known.watched.empty() || known.awaits_update) report_update(session, tensor);
  write.ordinal = session.writer().next_ordinal();
  write.counter = compat::counter_of(tensor).get();
  write.sequence = at::sequence_number::peek();
  std::tie(write.first_byte, write.end_byte) = byte_range(tensor);
  if (!known.writes.empty()) {
    // With no node made in between, whatever this write spoils was spoilt by the one before.
    const Write& last = known.writes.back();
    if (last.sequence == write.sequence && last.counter == write.counter && last.flags == write.flags &&
        last.first_byte <= write.first_byte && last.end_byte >= write.end_byte) {
      return;
    }
  }
  if (known.writes.size() == kWritesKept) forget_one(known.writes);
  known.writes.push_back(write);
}

void Writes::add_rebinding(Session& session, const c10::TensorImpl* target, const c10::TensorImpl* source,
                           Write write) {
  report_update(session, target);
  if (memory_of(source) == nullptr || memory_of(source) == memory_of(target)) return;
  note_moment();
  History& known = history(source);
  write.ordinal = session.writer().next_ordinal();
  write.rebound = target;
  if (known.writes.size() == kWritesKept) forget_one(known.writes);
  known.writes.push_back(write);
}

void Writes::watch(const c10::TensorImpl* tensor, Operand parameter) {
  std::vector<Operand>& watched = history(tensor).watched;
  if (std::ranges::find(watched, parameter.id, &Operand::id) == watched.end()) watched.push_back(parameter);
}

void Writes::report_update(Session& session, const c10::TensorImpl* tensor) {
  const auto known = histories_.find(memory_of(tensor));
  if (known == histories_.end()) return;
  if (std::exchange(known->second.awaits_update, false)) saw_update_ = true;
  for (const Operand& parameter : std::exchange(known->second.watched, {})) {
    session.emit({.kind = Kind::Updated, .inputs = {parameter}});
  }
}

bool Writes::was_written(const c10::TensorImpl* tensor) const { return histories_.count(memory_of(tensor)) > 0; }

std::optional<Writes::Write> Writes::first_after(const c10::TensorImpl* tensor, Ordinal saved_by, bool noticed) {
  const auto known = histories_.find(memory_of(tensor));
  if (known == histories_.end() || saved_by == 0) return std::nullopt;
  const auto& writes = known->second.writes;
  if (writes.empty() || writes.back().ordinal <= saved_by) return std::nullopt;
  const auto [first_byte, end_byte] = byte_range(tensor);
  for (Write write : writes) {
    const bool overlaps = write.rebound == tensor || (write.first_byte < end_byte && first_byte < write.end_byte);
    const bool reaches = noticed ? write.counter == compat::counter_of(tensor).get() : overlaps;
    if (write.ordinal <= saved_by || !reaches) continue;
    const auto same_op_before = [&](const Write& earlier) {
      return earlier.ordinal <= saved_by && earlier.op == write.op;
    };
    if (std::any_of(writes.begin(), writes.end(), same_op_before)) write.flags |= flag::kHabitual;
    return write;
  }
  return std::nullopt;
}

}  // namespace gradblame::runtime
