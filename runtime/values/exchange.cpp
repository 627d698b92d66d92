// When a device's batches are sent and taken in.
#include <chrono>
#include <cstdlib>
#include <thread>

#include "runtime/values/values.h"

namespace gradblame::runtime::values {
namespace {

// Between two backwards, so many batches may leave early for readings that are not needed. Then those are dropped.
constexpr int kMostEarlyBatches = 16;
// A device that is hung must not keep the process from ending.
constexpr std::chrono::seconds kLongestWait{5};
constexpr std::chrono::microseconds kPollInterval{200};

std::atomic<int> early_batches{0};
thread_local bool has_sent_before_wait = false;

bool may_send_early() { return early_batches++ < kMostEarlyBatches; }

void tell_pending() {
  with_session([](Session& session) { session.table<PendingReadings>().tell_ready(session); });
}

void before_write(const c10::TensorImpl* tensor) {
  if (!batches::hold_any()) return;
  const c10::TensorImpl* numbers = compat::is_subclass(tensor) ? numbers_of(tensor) : tensor;
  const c10::StorageImpl* memory = numbers != nullptr ? compat::storage_of(numbers) : nullptr;
  const batches::Held held = batches::holding_of(memory);
  if (held == batches::Held::No) return;
  if (held == batches::Held::Needed || may_send_early()) exchange();
  batches::drop(memory);
}

void wait_for_readings(std::chrono::steady_clock::time_point deadline) {
  batches::send();
  while (batches::take_in() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(kPollInterval);
  tell_pending();
}

}  // namespace

void exchange() {
  if (!batches::are_used()) return;
  batches::send();
  take_in();
  // Exit handlers run last first, so this one comes before the CUDA runtime's own, and a C++ program's stop() after.
  [[maybe_unused]] static const int registered = std::atexit(finish);
}

void exchange_if_full() {
  if (batches::are_full()) exchange();
}

void take_in() {
  if (!batches::are_used()) return;
  batches::take_in();
  tell_pending();
}

void before_op(const c10::FunctionSchema& schema, const at::RecordFunction& record) {
  if (!batches::hold_any()) return;
  const std::string_view name = schema.name();
  if (!name.starts_with("aten::")) return before_unseen_writes(record);
  // The program is about to wait for a value, and may then give up or skip a collective for a NaN.
  if (name == "aten::item" || name == "aten::is_nonzero") {
    const c10::IValue& value = record.inputs()[0];
    has_sent_before_wait = value.isTensor() && is_on_device(value.toTensor().unsafeGetTensorImpl()) && may_send_early();
    if (has_sent_before_wait) exchange();
    return;
  }
  const auto given = record.inputs();
  for (size_t index = 0; index < std::min(given.size(), schema.arguments().size()); ++index) {
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    if (alias != nullptr && alias->isWrite()) compat::for_each_tensor(given[index], before_write);
  }
}

void after_op() {
  if (std::exchange(has_sent_before_wait, false)) take_in();
}

void before_unseen_writes(const at::RecordFunction& record) {
  for (const c10::IValue& input : record.inputs()) compat::for_each_tensor(input, before_write);
}

void before_unseen_writes(compat::Gradients gradients) {
  for (const c10::TensorImpl* each : gradients) {
    if (each != nullptr) before_write(each);
  }
}

void release_held() {
  if (batches::hold_any()) exchange();
}

void end_backward(bool has_failed) {
  early_batches = 0;
  exchange();
  // Anomaly mode has just waited itself, and the readings tell which derivative it stopped at.
  if (has_failed && torch::autograd::AnomalyMode::is_enabled())
    wait_for_readings(std::chrono::steady_clock::now() + kLongestWait);
  with_session([](Session& session) {
    session.table<PendingReadings>().end_backward(session);
    session.table<Coverage>().end_backward();
  });
}

void finish() {
  if (!recording() || !batches::are_used()) return;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  wait_for_readings(deadline);
  read_doubted_weights();
  wait_for_readings(deadline);
  with_session([](Session& session) { session.table<PendingReadings>().tell_lag(session); });
}

}  // namespace gradblame::runtime::values
