// Reads each op's results. Its inputs are read only if a result is unusual, where the memory allows that.
#include <cmath>

#include "runtime/values/values.h"

namespace gradblame::runtime::values {
namespace {

// An op that only looks up or updates a few rows must not cost a pass over its whole table.
constexpr int64_t kSmallTensor = 1 << 16, kMostTimesResult = 64;
// On a device, one result in so many is read in any case, which narrows a NaN from a tame op down to a module.
constexpr int kMostUnreadInARow = 15;
// Such an op works on all gradients or weights, which are read anyway.
constexpr size_t kMostOperandsRead = 8;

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

bool is_small(const c10::TensorImpl* tensor) { return tensor->numel_ <= kMostNumbersAlwaysRead; }

// A tensor that outlives steps is seldom where a NaN comes from, and may be large.
Request request_for(const OpenOp& op, Operand operand, bool is_needed) {
  return {.is_needed = is_needed && !(op.is_selective && operand.has(Operand::kLasting | Operand::kGradient))};
}

bool is_past_full_reading() {
  return batches::are_used() && checks.load(std::memory_order_relaxed) == ValueChecks::LikelyOps &&
         Coverage::has_many_without_gradient();
}

// Fills in what choose_readings() needs of the inputs, which a boxed call may have freed by then. Says whether they
// are likely to be read.
bool survey_inputs(const ThreadState& thread, OpenOp& op) {
  op.reads_host = false;
  op.range = 0;
  bool has_device = false, are_all_small = true, has_data = false, has_node = false;
  for (size_t index = 0; index < thread.op_inputs.size(); ++index) {
    const c10::TensorImpl* input = thread.op_inputs[index];
    has_device = has_device || is_on_device(input);
    are_all_small = are_all_small && is_small(input);
    has_node = has_node || compat::node_of(input) != nullptr;
    if (!thread.op.inputs[index].has(Operand::kFloating) || input->is_wrapped_number_) continue;
    has_data = has_data || !thread.op.inputs[index].has(Operand::kLasting);
    op.reads_host = op.reads_host || !is_on_device(input);
    op.range = std::max(op.range, range_of(input));
  }
  op.takes_only_data = has_data && !has_node;
  return !has_device || (thread.op_inputs.size() <= kMostOperandsRead && (!op.is_tame || are_all_small));
}

Reading read_input_now(const ThreadState& thread, size_t index, int64_t most) {
  const OpenOp& op = in_progress().op;
  const Operand& input = thread.op.inputs[index];
  if (index >= op.inputs.size() || op.inputs[index].expired() || input.has(Operand::kWritten)) return {};
  const c10::TensorImpl* numbers = numbers_of(thread.op_inputs[index]);
  if (numbers == nullptr) return {};
  // A device's are read before it is known whether the result is unusual.
  if (is_on_device(numbers) && most == INT64_MAX && input.has(Operand::kLasting | Operand::kGradient))
    most = kSmallTensor;
  return numbers->numel_ <= most ? read_magnitude(numbers, request_for(op, input, op.is_needed || !is_small(numbers)))
                                 : Reading();
}

void emit_unusual(Session& session, Ordinal op, const std::vector<Operand>& operands, size_t outputs, uint16_t wanted,
                  const Readings& readings) {
  const auto is_wanted = [&](const Reading& each) { return (each.classes() & wanted) != 0; };
  if (std::ranges::none_of(std::span(readings).first(outputs), is_wanted)) return;
  Event event{.kind = Kind::OpValues, .value = session.back_to(op)};
  for (size_t index = 0; index < operands.size(); ++index) {
    if (readings[index].classes() == 0) continue;
    Operand& told = (index < outputs ? event.outputs : event.inputs).emplace_back(operands[index]);
    told.flags |= readings[index].classes() | readings[index].format();
  }
  session.emit(event);
}

}  // namespace

void begin_op(ThreadState& thread, const at::RecordFunction& record, Tameness tameness) {
  OpenOp& op = in_progress().op;
  op.inputs.clear();
  op.memories.clear();
  op.early.clear();
  op.odd_numbers.clear();
  op.has_indices = false;
  for (size_t index = 0; index < thread.op_inputs.size(); ++index) {
    const c10::TensorImpl* input = thread.op_inputs[index];
    op.memories.push_back(compat::storage_of(input));
    if (!thread.op.inputs[index].has(Operand::kFloating) || input->key_set_.has_all(c10::sparse_ks))
      op.has_indices = op.has_indices || is_index(input);
    if (input->is_wrapped_number_ && is_odd_number(input)) {
      op.odd_numbers.resize(index + 1);
      op.odd_numbers.back() = true;
    }
  }
  op.is_selective = leaves_ops_unread() || (thread.op.has(flag::kGradOff) && is_past_full_reading());
  op.is_tame = op.is_selective && is_tame(tameness, record.inputs());
  const bool may_read = !op.is_selective || survey_inputs(thread, op);
  op.early.resize(thread.op_inputs.size());
  for (size_t index = 0; index < thread.op_inputs.size(); ++index) {
    const Operand& input = thread.op.inputs[index];
    // A subclass's Python code runs inside the op, and a weak reference could disturb that.
    const bool is_early = !thread.muted || (input.has(Operand::kWritten) && is_on_device(thread.op_inputs[index]));
    const bool is_floating = input.has(Operand::kFloating);
    op.inputs.push_back(compat::weak_tensor(is_floating && !is_early ? thread.op_inputs[index] : nullptr));
    const c10::TensorImpl* numbers = is_early && may_read ? numbers_of(thread.op_inputs[index]) : nullptr;
    if (numbers != nullptr && (!op.has_indices || numbers->numel_ <= kSmallTensor))
      op.early[index] = read_magnitude(numbers, request_for(op, input, !op.is_tame));
  }
}

uint32_t choose_readings(const ThreadState& thread, const at::RecordFunction& record, Tameness tameness) {
  InProgress& own = in_progress();
  OpenOp& op = own.op;
  op.is_needed = !op.is_tame;
  op.unread = 0;
  if (!op.is_selective) return 0;
  size_t count = 0, on_device = 0;
  bool are_all_small = true;
  for (const c10::IValue& result : record.outputs()) {
    compat::for_each_tensor(result, [&](const c10::TensorImpl* tensor) {
      const Operand output = count < thread.op.outputs.size() ? thread.op.outputs[count++] : Operand{};
      if (!is_on_device(tensor) || !output.has(Operand::kFloating) || !is_computed(thread, output, tensor)) return;
      ++on_device;
      are_all_small = are_all_small && is_small(tensor);
      const bool begins_graph = op.takes_only_data && compat::node_of(tensor) != nullptr;
      const bool narrows = tameness == Tameness::UnlessNarrowing && (op.reads_host || range_of(tensor) < op.range);
      op.is_needed = op.is_needed || begins_graph || narrows;
    });
  }
  if (on_device == 0) return 0;
  const bool has_many = std::max(on_device, thread.op_inputs.size()) > kMostOperandsRead;
  if (!has_many && (op.is_needed || are_all_small)) return 0;
  const bool is_due = !has_many && ++own.unread_ops_in_a_row > kMostUnreadInARow;
  if (is_due) own.unread_ops_in_a_row = 0;
  op.is_needed = is_due;
  return op.unread = flag::kUnreadInputs | (is_due ? 0 : flag::kUnreadResult);
}

void end_op(ThreadState& thread, const at::RecordFunction& record, Ordinal ordinal) {
  OpenOp& op = in_progress().op;
  if ((op.unread & flag::kUnreadResult) != 0) return op.inputs.clear();
  std::vector<Operand> operands;
  Readings readings;
  size_t count = 0;
  int64_t largest = 0;
  bool is_late = false;
  for (const c10::IValue& result : record.outputs()) {
    compat::for_each_tensor(result, [&](const c10::TensorImpl* tensor) {
      const Operand output = count < thread.op.outputs.size() ? thread.op.outputs[count++] : Operand{};
      if (!output.has(Operand::kFloating) || !is_computed(thread, output, tensor)) return;
      const c10::TensorImpl* numbers = numbers_of(tensor);
      if (numbers == nullptr || numbers->numel_ == 0 ||
          (op.has_indices && output.has(Operand::kAlias) && numbers->numel_ > kSmallTensor))
        return;
      Reading reading = read_magnitude(numbers, request_for(op, output, op.is_needed));
      if (!is_on_device(numbers) && !reading.may_be_unusual()) return;
      is_late = is_late || is_on_device(numbers);
      largest = std::max(largest, numbers->numel_);
      operands.push_back(output);
      readings.push_back(std::move(reading));
    });
  }
  if (const size_t outputs = operands.size(); outputs > 0) {
    const bool is_loss = largest == 1 && (is_late || readings[0].is_non_finite());
    const int64_t most = is_loss ? INT64_MAX : kSmallTensor + kMostTimesResult * largest;
    for (size_t index = 0; index < thread.op.inputs.size() && op.unread == 0; ++index) {
      if (!thread.op.inputs[index].has(Operand::kFloating)) continue;
      if (index < op.odd_numbers.size() && op.odd_numbers[index]) continue;
      operands.push_back(thread.op.inputs[index]);
      const bool is_early = !op.early[index].is_ready() || op.early[index].is_known();
      readings.push_back(is_early ? op.early[index] : read_input_now(thread, index, most));
    }
    // Zeros are explained from a step that was read in full.
    const uint16_t wanted = Operand::kNonFinite | Operand::kUnread | (is_late && op.is_selective ? 0 : Operand::kZero);
    with_session([&](Session& session) {
      session.table<PendingReadings>().when_ready(
          session, std::move(readings),
          [ordinal, outputs, wanted, operands = std::move(operands)](Session& later, const Readings& read) {
            emit_unusual(later, ordinal, operands, outputs, wanted, read);
          });
    });
  }
  op.inputs.clear();
  exchange_if_full();
}

}  // namespace gradblame::runtime::values
