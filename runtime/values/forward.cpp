// Reads each op's results. Its inputs are read only if a result is unusual, where the memory allows that.
#include <cmath>

#include "runtime/values/values.h"

namespace gradblame::runtime::values {
namespace {

// An op that only looks up or updates a few rows must not cost a pass over its whole table.
constexpr int64_t kSmallTensor = 1 << 16, kMostTimesResult = 64;

const c10::TensorImpl* input_of(const ThreadState& thread, size_t index) {
  return static_cast<const c10::TensorImpl*>(thread.op_inputs[index]);
}

bool is_index(const c10::TensorImpl* tensor) {
  return tensor->key_set_.has_all(c10::sparse_ks) ||
         (!compat::sizes_of(tensor).empty() && (tensor->dtype() == c10::kLong || tensor->dtype() == c10::kInt));
}

bool is_odd_number(const c10::TensorImpl* number) {
  return number->dtype() == c10::kDouble && !std::isfinite(*static_cast<const double*>(number->data()));
}

bool is_computed(const ThreadState& thread, Operand output, const c10::TensorImpl* tensor) {
  const auto is_it = [&](const Operand& input) { return input.id == output.id; };
  const auto input = std::ranges::find_if(thread.op.inputs, is_it);
  if (input != thread.op.inputs.end()) return input->has(Operand::kWritten);
  const c10::StorageImpl* memory = compat::storage_of(tensor);
  const bool is_only_mapped = thread.op.inputs.empty() && memory != nullptr && compat::is_foreign(memory);
  const std::vector<const void*>& read = in_progress().op.memories;
  return !is_only_mapped && (memory == nullptr || std::ranges::find(read, memory) == read.end());
}

Reading read_input_now(const ThreadState& thread, size_t index, int64_t most) {
  const OpenOp& op = in_progress().op;
  if (index >= op.inputs.size() || op.inputs[index].expired() || thread.op.inputs[index].has(Operand::kWritten))
    return {};
  const c10::TensorImpl* numbers = numbers_of(input_of(thread, index));
  return numbers != nullptr && numbers->numel_ <= most && !is_read_later(numbers) ? read_magnitude(numbers) : Reading();
}

void emit_unusual(Session& session, Ordinal op, std::vector<Operand> operands, size_t outputs,
                  const Readings& readings) {
  const auto is_unusual = [](const Reading& each) { return each.may_be_unusual(); };
  if (std::ranges::none_of(std::span(readings).first(outputs), is_unusual)) return;
  Event event{.kind = Kind::OpValues, .value = session.back_to(op)};
  for (size_t index = 0; index < operands.size(); ++index) {
    if (readings[index].classes() == 0) continue;
    operands[index].flags |= readings[index].classes() | readings[index].format();
    (index < outputs ? event.outputs : event.inputs).push_back(operands[index]);
  }
  session.emit(event);
}

}  // namespace

void begin_op(ThreadState& thread) {
  OpenOp& op = in_progress().op;
  op.inputs.clear();
  op.memories.clear();
  op.early.clear();
  op.odd_numbers.clear();
  op.has_indices = false;
  bool reads_early = !thread.muted;  // A subclass's Python code runs inside, and a weak reference could disturb that.
  for (size_t index = 0; index < thread.op_inputs.size(); ++index) {
    const c10::TensorImpl* input = input_of(thread, index);
    op.memories.push_back(compat::storage_of(input));
    if (!thread.op.inputs[index].has(Operand::kFloating) || input->key_set_.has_all(c10::sparse_ks))
      op.has_indices = op.has_indices || is_index(input);
    reads_early = reads_early || (is_read_later(input) && !input->is_wrapped_number_);
    if (input->is_wrapped_number_ && is_odd_number(input)) {
      op.odd_numbers.resize(index + 1);
      op.odd_numbers.back() = true;
    }
  }
  for (size_t index = 0; index < thread.op_inputs.size(); ++index) {
    const bool is_floating = thread.op.inputs[index].has(Operand::kFloating);
    if (!reads_early) {
      op.inputs.push_back(compat::weak_tensor(is_floating ? input_of(thread, index) : nullptr));
    } else {
      const c10::TensorImpl* numbers = numbers_of(input_of(thread, index));
      const bool is_read = checks_ops_on(numbers) && (!op.has_indices || numbers->numel_ <= kSmallTensor);
      op.early.push_back(is_read ? read_magnitude(numbers) : Reading());
    }
  }
}

void end_op(ThreadState& thread, const at::RecordFunction& record, Ordinal ordinal) {
  OpenOp& op = in_progress().op;
  std::vector<Operand> operands;
  Readings readings;
  size_t count = 0;
  int64_t largest = 0;
  for (const c10::IValue& result : record.outputs()) {
    compat::for_each_tensor(result, [&](const c10::TensorImpl* tensor) {
      const Operand output = count < thread.op.outputs.size() ? thread.op.outputs[count++] : Operand{};
      if (!output.has(Operand::kFloating) || !is_computed(thread, output, tensor)) return;
      const c10::TensorImpl* numbers = numbers_of(tensor);
      if (!checks_ops_on(numbers) || (op.has_indices && output.has(Operand::kAlias) && numbers->numel_ > kSmallTensor))
        return;
      Reading reading = read_magnitude(numbers);
      if (!reading.may_be_unusual()) return;
      largest = std::max(largest, numbers->numel_);
      operands.push_back(output);
      readings.push_back(std::move(reading));
    });
  }
  if (const size_t outputs = operands.size(); outputs > 0) {
    const bool is_loss = largest == 1 && readings[0].is_ready() && readings[0].is_non_finite();
    const int64_t most = is_loss ? INT64_MAX : kSmallTensor + kMostTimesResult * largest;
    for (size_t index = 0; index < thread.op.inputs.size(); ++index) {
      if (!thread.op.inputs[index].has(Operand::kFloating)) continue;
      if (index < op.odd_numbers.size() && op.odd_numbers[index]) continue;
      operands.push_back(thread.op.inputs[index]);
      readings.push_back(index < op.early.size() ? op.early[index] : read_input_now(thread, index, most));
    }
    with_session([&](Session& session) {
      session.table<PendingReadings>().when_ready(
          session, std::move(readings),
          [ordinal, outputs, operands = std::move(operands)](Session& later, const Readings& read) {
            emit_unusual(later, ordinal, operands, outputs, read);
          });
    });
    if (has_many_unsent_readings()) tell_arrived_readings();
  }
  op.inputs.clear();
}

void tell_arrived_readings() {
  exchange_with_devices();
  with_session([](Session& session) { session.table<PendingReadings>().tell_ready(session); });
}

}  // namespace gradblame::runtime::values
