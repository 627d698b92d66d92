#include "runtime/values/batches.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/sum.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/flat_hash_map.h>

#include <cmath>
#include <list>
#include <mutex>

#include "runtime/values/cuda_calls.h"
#include "runtime/values/layout.h"

namespace gradblame::runtime::batches {
namespace {

using c10::ScalarType;

// What is held may raise the program's peak of memory. Anything larger is reduced at once, by a kernel of its own.
constexpr size_t kMostBytesHeld = 16 << 20, kMostBytesOfOne = 4 << 20, kMostTensorsHeld = 2048;
// Every type is gathered as this one, so that one cat serves them all.
constexpr ScalarType kWord = ScalarType::Short;

enum class Measure : uint8_t { Magnitude, Digest, DigestOfSum, Sample, Norm, Number };

// Adjacent numbers. It holds their storage and no tensor, as autograd copies a gradient that has another reference.
struct Stretch {
  c10::Storage memory;
  ScalarType type;
  int64_t offset, count;

  int64_t width() const { return static_cast<int64_t>(c10::elementSize(type)); }

  at::Tensor tensor_of(ScalarType as) const {
    const int64_t ratio = width() / static_cast<int64_t>(c10::elementSize(as));
    auto alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(memory), c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::scalarTypeToTypeMeta(as));
    alias.unsafeGetTensorImpl()->set_storage_offset(offset * ratio);
    alias.unsafeGetTensorImpl()->set_sizes_contiguous({count * ratio});
    return alias;
  }
};

struct HeldTensor {
  Stretch stretch;
  Measure measure;
  compat::WeakCounter counter;  // With a strong one, torch would copy a tensor that a factory has just made.
  uint32_t version;
  const void* data;
  size_t earlier_on_its_memory = SIZE_MAX;
  bool is_needed = false, is_dropped = false;

  // The last defence against reading other values than were asked for, as after a write that was not observed.
  bool is_unchanged() const {
    const auto versions = counter.lock();
    return !is_dropped && stretch.memory.unsafeGetStorageImpl()->data_ptr_.get() == data &&
           (!versions || versions->version_ == version);
  }
};

// The tensors of one stream, in the order of their readings.
struct OpenBatch {
  c10::Stream stream;
  uint64_t captures_before = cuda::captures_begun;
  std::shared_ptr<DeviceResults> results = std::make_shared<DeviceResults>();
  std::vector<HeldTensor> held{};
  ska::flat_hash_map<const c10::StorageImpl*, size_t> last_on_memory{};

  template <class Visit>
  void visit_on(const c10::StorageImpl* memory, Visit visit) {
    const auto last = last_on_memory.find(memory);
    for (size_t index = last != last_on_memory.end() ? last->second : SIZE_MAX; index != SIZE_MAX;
         index = held[index].earlier_on_its_memory)
      visit(index);
  }
};

struct SentBatch {
  struct Piece {
    size_t reading;
    ScalarType type;
    int64_t count;
    Measure measure;
  };

  c10::Stream stream;
  std::shared_ptr<DeviceResults> results;
  std::vector<Piece> pieces{};
  at::Tensor on_host{};
  std::optional<c10::Event> copied{};
};

struct Batches {
  std::mutex mutex;
  std::list<OpenBatch> open;
  std::list<SentBatch> sent, abandoned;
  // What samples are gathered by. Each stream has its own, which then need no wait for another.
  std::map<std::tuple<c10::DeviceIndex, c10::StreamId, std::vector<int64_t>>, at::Tensor> positions;
  std::atomic<size_t> tensors{0}, bytes{0};
  std::atomic<bool> are_used{false}, have_failed{false};
};

// Never destroyed: at exit the driver may be gone before its events.
Batches* all = new Batches;

Stretch stretch_of(const c10::TensorImpl* tensor, int64_t count) {
  const ScalarType type = type_of(tensor);
  const int64_t parts = c10::isComplexType(type) ? 2 : 1;
  return {tensor->storage_, c10::toRealValueType(type), compat::offset_of(tensor) * parts, count * parts};
}

// Without memory if the program has freed it.
Stretch stretch_of(const WeakNumbers& numbers) {
  return {c10::Storage(numbers.memory.lock()), numbers.type, numbers.offset, numbers.count};
}

Reading hold(const c10::TensorImpl* tensor, int64_t count, Measure measure, Request request, uint16_t format) {
  const c10::Device device = tensor->device_default();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const c10::StorageImpl* memory = compat::storage_of(tensor);
  // Outside the lock, as a storage's count of references may take the GIL.
  HeldTensor wanted{stretch_of(tensor, count), measure, compat::WeakCounter(compat::counter_of(tensor)),
                    compat::version_of(tensor), memory->data_ptr_.get()};
  const std::lock_guard lock(all->mutex);
  auto batch = std::ranges::find_if(all->open, [&](const OpenBatch& each) {
    return each.stream == stream && each.captures_before == cuda::captures_begun;
  });
  if (batch == all->open.end()) batch = all->open.insert(batch, OpenBatch{stream});
  const auto key = [](const HeldTensor& each) {
    return std::tie(each.stretch.type, each.stretch.offset, each.stretch.count, each.measure, each.version,
                    each.is_dropped);
  };
  size_t index = batch->held.size();
  batch->visit_on(memory, [&](size_t each) { index = key(batch->held[each]) == key(wanted) ? each : index; });
  if (index == batch->held.size()) {
    const auto [last, is_first] = batch->last_on_memory.emplace(memory, index);
    if (!is_first) wanted.earlier_on_its_memory = std::exchange(last->second, index);
    if (is_first && !request.is_lasting) all->bytes += memory->nbytes();
    batch->held.push_back(std::move(wanted));
    ++all->tensors;
    all->are_used = true;
  }
  batch->held[index].is_needed |= request.is_needed;
  return {batch->results, index, format};
}

template <class Reduce>
Reading hold_result(const c10::TensorImpl* tensor, Measure measure, Reduce reduce) {
  const Unobserved unobserved;
  const at::Tensor result = reduce(compat::Borrowed(tensor).tensor);
  return hold(result.unsafeGetTensorImpl(), 1, measure, {}, format_flag(type_of(tensor)));
}

template <class Ask>
Reading unless_it_fails(Ask ask) noexcept try {
  return may_run_ops() ? ask() : Reading();
} catch (const std::exception&) {
  return {};  // As when the device's memory is full.
}

// Puts each larger tensor's largest magnitude or norm in its place.
void reduce_larger(std::vector<HeldTensor*>& held) {
  std::map<std::pair<ScalarType, Measure>, std::vector<Stretch*>> alike;
  for (HeldTensor* each : held) {
    if (each->stretch.count > kMostCopiedWhole) alike[{each->stretch.type, each->measure}].push_back(&each->stretch);
  }
  for (const auto& [kind, stretches] : alike) {
    const auto [type, measure] = kind;
    const double order = measure == Measure::Norm ? 2 : HUGE_VAL;
    // A norm in 16 bits would overflow, or keep two digits.
    const std::optional<ScalarType> result_type =
        measure == Measure::Norm && format_flag(type) != 0 ? std::optional(ScalarType::Float) : std::nullopt;
    std::vector<at::Tensor> tensors;
    for (const Stretch* each : stretches) tensors.push_back(each->tensor_of(type));
    // A foreach reduction takes three launches.
    constexpr size_t kFewestForForeach = 3;
    if (tensors.size() >= kFewestForForeach) {
      tensors = at::_foreach_norm(tensors, order, result_type);
    } else {
      for (at::Tensor& each : tensors) each = at::linalg_vector_norm(each, order, std::nullopt, false, result_type);
    }
    for (size_t index = 0; index < tensors.size(); ++index)
      *stretches[index] = stretch_of(tensors[index].unsafeGetTensorImpl(), 1);
  }
}

// As sum_of_bits(). Mixing takes a temporary, so a large tensor goes in pieces.
at::Tensor sum_of_bits_on_device(const at::Tensor& tensor) {
  const size_t width = tensor.itemsize();
  const ScalarType integer = width == 2 ? ScalarType::Short : width == 4 ? ScalarType::Int : ScalarType::Long;
  const auto pieces = static_cast<int64_t>((tensor.nbytes() + kMostBytesHeld - 1) / kMostBytesHeld);
  const at::IntArrayRef sizes = tensor.sizes();
  const int64_t longest_axis = std::ranges::max_element(sizes) - sizes.begin();
  at::Tensor total;
  for (const at::Tensor& bits : tensor.view(integer).chunk(pieces, longest_axis)) {
    const at::Tensor sum = at::sum(at::addcmul(bits, bits, bits, 2), integer);
    total = total.defined() ? total.add_(sum) : sum;
  }
  return total;
}

// It runs on the stream that made or used each tensor. No use is recorded with the allocator, as the CUDA graphs of
// torch.compile fail on a block that has one.
void start_copy(OpenBatch& batch, SentBatch& sent) {
  // A replay writes to the tensors of its graph unobserved.
  if (batch.captures_before != cuda::captures_begun) return;
  const c10::StreamGuard on_its_stream(batch.stream);
  std::vector<HeldTensor*> held;
  for (HeldTensor& each : batch.held) {
    if (each.is_unchanged()) held.push_back(&each);
  }
  if (held.empty()) return;
  reduce_larger(held);
  // The widest first, so that each is aligned.
  std::ranges::stable_sort(held, std::greater(), [](const HeldTensor* each) { return each->stretch.width(); });
  std::vector<at::Tensor> words;
  for (const HeldTensor* each : held) {
    words.push_back(each->stretch.tensor_of(kWord));
    sent.pieces.push_back(
        {static_cast<size_t>(each - batch.held.data()), each->stretch.type, each->stretch.count, each->measure});
  }
  const at::Tensor gathered = words.size() == 1 ? words[0] : at::cat(words);
  sent.on_host = gathered.to(gathered.options().device(c10::kCPU), /*non_blocking=*/true);
  sent.copied.emplace(batch.stream.device_type()).record(batch.stream);
}

double measured(const SentBatch::Piece& piece, const char* first) {
  const size_t width = c10::elementSize(piece.type);
  if (piece.measure == Measure::DigestOfSum) {
    uint64_t sum = 0;
    std::memcpy(&sum, first, width);
    return shortened_digest(sum, width);
  }
  if (piece.measure == Measure::Number) return Reading::other_than_unknown(number_at(first, piece.type));
  static constexpr int64_t kAdjacent = 1;
  const Strided numbers{first, format_of(piece.type).value_or(FloatFormat::Float), {&piece.count, 1}, {&kAdjacent, 1}};
  if (piece.measure == Measure::Norm) return norm_of(first, numbers.format, piece.count);
  return piece.measure == Measure::Digest ? shortened_digest(sum_of_bits(numbers), width) : largest_magnitude(numbers);
}

void read_copy(SentBatch& batch) {
  const auto* next = static_cast<const char*>(batch.on_host.const_data_ptr());
  for (const SentBatch::Piece& piece : batch.pieces) {
    const size_t width = c10::elementSize(piece.type);
    batch.results->numbers[piece.reading] = piece.measure == Measure::Sample ? 0 : measured(piece, next);
    for (int64_t index = 0; piece.measure == Measure::Sample && index < piece.count; ++index)
      batch.results->samples[piece.reading].push_back(number_at(next + index * width, piece.type));
    next += piece.count * width;
  }
  batch.results->have_arrived = true;
  // Without the guard, older versions of torch make a context on the thread's current device.
  const c10::StreamGuard on_its_stream(batch.stream);
  batch.copied.reset();
  batch.on_host.reset();
}

// The copy is from pinned memory, as one from any other may wait for the stream.
at::Tensor positions_on(c10::Device device, const std::vector<int64_t>& offsets) {
  const std::tuple key(device.index(), c10::impl::VirtualGuardImpl(device.type()).getStream(device).id(), offsets);
  if (const std::lock_guard lock(all->mutex); all->positions.contains(key)) return all->positions.at(key);
  const c10::DeviceGuard on_its_device(device);
  const at::Tensor pinned = at::empty({std::ssize(offsets)}, at::TensorOptions(ScalarType::Long).pinned_memory(true));
  std::ranges::copy(offsets, pinned.mutable_data_ptr<int64_t>());
  at::Tensor on_device = pinned.to(at::TensorOptions(ScalarType::Long).device(device), /*non_blocking=*/true);
  const std::lock_guard lock(all->mutex);
  return all->positions[key] = std::move(on_device);
}

}  // namespace

// A graph that is being captured would take in the recorder's kernels, and would break at a query.
bool may_run_ops() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return !cuda::is_capturing() && !all->have_failed &&
         !included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         !included.has(c10::DispatchKey::Functionalize) && !included.has(c10::DispatchKey::Tracer);
}

Reading ask_magnitude(const c10::TensorImpl* numbers, Request request) {
  return unless_it_fails([&] {
    const int64_t count = distinct_numbers(numbers);
    const bool has_no_gaps = numbers->is_non_overlapping_and_dense_ || numbers_spanned(numbers) == count;
    if (has_no_gaps && (request.is_lasting || compat::storage_of(numbers)->nbytes() <= kMostBytesOfOne))
      return hold(numbers, count, Measure::Magnitude, request, format_flag(type_of(numbers)));
    if (!request.is_needed) return Reading();
    return hold_result(numbers, Measure::Magnitude,
                       [](const at::Tensor& tensor) { return at::linalg_vector_norm(tensor, HUGE_VAL); });
  });
}

Reading ask_first_numbers(const c10::TensorImpl* numbers) {
  if (!numbers->is_non_overlapping_and_dense_) return {};
  return unless_it_fails([&] {
    return hold(numbers, std::min(numbers->numel_, kMostCopiedWhole / 2), Measure::Magnitude, kOfWeight,
                format_flag(type_of(numbers)));
  });
}

WeakNumbers weak_numbers(const c10::TensorImpl* numbers) {
  return {compat::weak_storage_of(numbers), type_of(numbers), compat::offset_of(numbers), numbers_spanned(numbers)};
}

Reading ask_magnitude(const WeakNumbers& numbers) {
  return unless_it_fails([&] {
    const Stretch stretch = stretch_of(numbers);
    const at::Tensor tensor = stretch.memory ? stretch.tensor_of(stretch.type) : at::Tensor();
    const c10::TensorImpl* alive = tensor.defined() ? numbers_of(tensor.unsafeGetTensorImpl()) : nullptr;
    return alive != nullptr ? ask_magnitude(alive, kOfWeight) : Reading();
  });
}

Reading ask_digest(const c10::TensorImpl* numbers) {
  return unless_it_fails([&] {
    if (numbers->is_non_overlapping_and_dense_ && numbers->numel_ <= kMostCopiedWhole)
      return hold(numbers, numbers->numel_, Measure::Digest, kOfWeight, format_flag(type_of(numbers)));
    return hold_result(numbers, Measure::DigestOfSum, sum_of_bits_on_device);
  });
}

Reading ask_number(const c10::TensorImpl* numbers) {
  return unless_it_fails([&] { return hold(numbers, 1, Measure::Number, kOfWeight, 0); });
}

Reading ask_norm(const WeakNumbers& numbers, Request request) {
  return unless_it_fails([&] {
    const Stretch stretch = stretch_of(numbers);
    if (!stretch.memory) return Reading();
    const at::Tensor alias = stretch.tensor_of(stretch.type);
    return hold(alias.unsafeGetTensorImpl(), numbers.count, Measure::Norm, request, format_flag(numbers.type));
  });
}

Reading ask_sample(const WeakNumbers& numbers, const std::vector<int64_t>& offsets) {
  return unless_it_fails([&] {
    const Unobserved unobserved;
    const Stretch stretch = stretch_of(numbers);
    if (!stretch.memory) return Reading();
    const at::Tensor sample =
        at::index_select(stretch.tensor_of(stretch.type), 0, positions_on(stretch.memory.device(), offsets));
    return hold(sample.unsafeGetTensorImpl(), std::ssize(offsets), Measure::Sample, {}, format_flag(stretch.type));
  });
}

void forget_positions() {
  if (!are_used()) return;
  decltype(all->positions) freed;  // Outside the lock.
  const std::lock_guard lock(all->mutex);
  freed.swap(all->positions);
}

bool are_used() { return all->are_used; }

bool hold_any() { return all->tensors > 0; }

bool are_full() { return all->bytes >= kMostBytesHeld || all->tensors >= kMostTensorsHeld; }

Held holding_of(const c10::StorageImpl* memory) {
  Held found = Held::No;
  const std::lock_guard lock(all->mutex);
  for (OpenBatch& batch : all->open) {
    batch.visit_on(memory, [&](size_t index) {
      const HeldTensor& each = batch.held[index];
      if (!each.is_dropped) found = std::max(found, each.is_needed ? Held::Needed : Held::Optional);
    });
  }
  return found;
}

void drop(const c10::StorageImpl* memory) {
  const std::lock_guard lock(all->mutex);
  for (OpenBatch& batch : all->open) batch.visit_on(memory, [&](size_t index) { batch.held[index].is_dropped = true; });
}

void send() {
  if (!hold_any() || (!may_run_ops() && !all->have_failed)) return;
  std::list<OpenBatch> open;
  std::list<SentBatch> sent;
  {
    const std::lock_guard lock(all->mutex);
    open.swap(all->open);
    all->tensors = all->bytes = 0;
  }
  const Unobserved unobserved;
  for (OpenBatch& batch : open) {
    batch.results->numbers.assign(batch.held.size(), Reading::kUnknown);
    SentBatch copy{batch.stream, batch.results};
    try {
      if (!all->have_failed) start_copy(batch, copy);
    } catch (const std::exception&) {
      copy.copied.reset();  // As when the device's memory is full. A later batch may find room.
    }
    if (copy.copied) {
      sent.push_back(std::move(copy));
    } else {
      batch.results->have_arrived = true;
    }
  }
  const std::lock_guard lock(all->mutex);
  all->sent.splice(all->sent.end(), sent);
}

bool take_in() {
  std::list<SentBatch> sent;
  {
    const std::lock_guard lock(all->mutex);
    if (!may_run_ops()) return !all->sent.empty();
    sent.swap(all->sent);
  }
  try {
    for (; !sent.empty() && sent.front().copied->query(); sent.pop_front()) read_copy(sent.front());
  } catch (const std::exception&) {
    // The program will meet the device's error itself. Destroying these would only have torch warn of it.
    all->have_failed = true;
    const std::lock_guard lock(all->mutex);
    all->abandoned.splice(all->abandoned.end(), sent);
  }
  const std::lock_guard lock(all->mutex);
  all->sent.splice(all->sent.begin(), sent);
  return !all->sent.empty();
}

void reset() {
  if (all->are_used) all = new Batches;
}

}  // namespace gradblame::runtime::batches
