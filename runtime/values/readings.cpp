#include "runtime/values/readings.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/sum.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cmath>
#include <list>
#include <mutex>

#include "runtime/recorder.h"
#include "runtime/values/residency.h"
#include "runtime/values/scan.h"

namespace gradblame::runtime {
namespace {

using c10::ScalarType;

constexpr double kHugeMagnitude = 0x1p40;
constexpr size_t kManyUnsent = 4096;

// Results of one type, on one stream, which travel to the host together.
struct Batch {
  c10::Stream stream;
  ScalarType type;
  std::shared_ptr<DeviceResults> results = std::make_shared<DeviceResults>();
  std::vector<at::Tensor> on_device{};
  at::Tensor on_host{};
  std::optional<c10::Event> copied{};
};

struct Devices {
  std::mutex mutex;
  std::list<Batch> open, sent;
  std::atomic<size_t> unsent{0};
  std::atomic<bool> are_used{false}, have_failed{false};
};

// Never destroyed: at exit the driver may be gone before its events.
Devices& devices() {
  static auto* const all = new Devices;
  return *all;
}

std::atomic<bool> defers_host{false};
std::atomic<int> captures{0};
int (*cuda_begin_capture)(void*, int) = nullptr;
int (*cuda_end_capture)(void*, void*) = nullptr;

int begin_capture(void* stream, int mode) {
  ++captures;
  const int error = cuda_begin_capture(stream, mode);
  if (error != 0) --captures;
  return error;
}

int end_capture(void* stream, void* graph) {
  const int error = cuda_end_capture(stream, graph);
  if (captures > 0) --captures;
  return error;
}

// The recorder's own ops reach neither autograd, autocast, a mode nor any profiler.
struct Unobserved {
  at::DisableRecordFunctionGuard no_callbacks;
  c10::impl::ExcludeDispatchKeyGuard no_layers{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset | c10::python_ks};
};

// A graph that is being captured would take in the recorder's kernels, and would break at a query.
bool may_use_devices() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return captures == 0 && !devices().have_failed && !included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         !included.has(c10::DispatchKey::Functionalize) && !included.has(c10::DispatchKey::Tracer);
}

ScalarType type_of(const c10::TensorImpl* tensor) {
  auto type = tensor->dtype();
  return type.isScalarType() ? type.toScalarType() : ScalarType::Undefined;
}

std::optional<FloatFormat> format_of(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
    case ScalarType::ComplexFloat:
      return FloatFormat::Float;
    case ScalarType::Double:
    case ScalarType::ComplexDouble:
      return FloatFormat::Double;
    case ScalarType::Half:
      return FloatFormat::Half;
    case ScalarType::BFloat16:
      return FloatFormat::BFloat;
    default:
      return std::nullopt;
  }
}

uint16_t format_flag(ScalarType type) {
  return type == ScalarType::Half ? Operand::kHalf : type == ScalarType::BFloat16 ? Operand::kBFloat : 0;
}

// From its first number to its last; negative if a stride is.
int64_t numbers_spanned(const c10::TensorImpl* tensor) {
  if (tensor->is_contiguous_) return tensor->numel_;
  const c10::IntArrayRef sizes = compat::sizes_of(tensor), strides = compat::strides_of(tensor);
  int64_t span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (strides[axis] < 0) return -1;
    span += (sizes[axis] - 1) * strides[axis];
  }
  return span;
}

// FSDP frees the storage under tensors that live on.
bool lies_in_its_storage(const c10::TensorImpl* tensor) {
  const c10::StorageImpl* storage = compat::storage_of(tensor);
  if (storage == nullptr || storage->size_bytes_is_heap_allocated_) return false;
  if (tensor->numel_ == 0) return true;
  const int64_t span = numbers_spanned(tensor);
  return span > 0 && storage->data_ptr_.get() != nullptr &&
         (compat::offset_of(tensor) + span) * tensor->dtype().itemsize() <= storage->nbytes();
}

Strided on_host(const c10::TensorImpl* tensor) {
  static constexpr int64_t kAdjacent = 1;
  const ScalarType type = type_of(tensor);
  Strided numbers{.first = static_cast<const char*>(compat::storage_of(tensor)->data_ptr_.get()) +
                           compat::offset_of(tensor) * tensor->dtype().itemsize(),
                  .format = format_of(type).value_or(FloatFormat::Float),
                  .sizes = {&tensor->numel_, 1},
                  .strides = {&kAdjacent, 1},
                  .parts = c10::isComplexType(type) ? 2 : 1};
  if (tensor->is_non_overlapping_and_dense_) return numbers;
  numbers.sizes = {compat::sizes_of(tensor).data(), compat::sizes_of(tensor).size()};
  numbers.strides = {compat::strides_of(tensor).data(), compat::strides_of(tensor).size()};
  return numbers;
}

// A program may map a file that is larger than the machine's memory, and use a few rows of it.
bool would_page_in(const c10::TensorImpl* tensor) {
  constexpr uint64_t kHarmlessBytes = 1 << 20;
  if (!compat::is_foreign(compat::storage_of(tensor)) || !tensor->key_set_.has(c10::DispatchKey::CPU)) return false;
  const uint64_t bytes = numbers_spanned(tensor) * tensor->dtype().itemsize();
  return bytes > kHarmlessBytes && !is_mostly_resident(on_host(tensor).first, bytes);
}

// Short enough that it does not give away a parameter of one number.
double shortened(uint64_t sum, size_t bytes) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15ULL;
  constexpr int kDigestBits = 16;
  return static_cast<double>(((sum & (UINT64_MAX >> (64 - 8 * bytes))) * kGoldenRatio) >> (64 - kDigestBits));
}

template <class Compute>
Reading enqueue(const c10::TensorImpl* tensor, Compute compute) noexcept try {
  if (!may_use_devices()) return {};
  const Unobserved unobserved;
  const compat::Borrowed borrowed(tensor);
  at::Tensor result = compute(borrowed.tensor);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(result.device().type()).getStream(result.device());
  const std::lock_guard lock(devices().mutex);
  std::list<Batch>& open = devices().open;
  auto batch = std::ranges::find_if(
      open, [&](const Batch& each) { return each.stream == stream && each.type == result.scalar_type(); });
  if (batch == open.end()) batch = open.insert(open.end(), Batch{stream, result.scalar_type()});
  batch->on_device.push_back(std::move(result));
  ++devices().unsent;
  devices().are_used = true;
  return {batch->results, batch->on_device.size() - 1, format_flag(type_of(tensor))};
} catch (const std::exception&) {
  return {};  // As when the device's memory is full.
}

void send(Batch& batch) {
  const c10::StreamGuard on_its_stream(batch.stream);
  const at::Tensor stacked = at::stack(std::exchange(batch.on_device, {}));
  batch.on_host = stacked.to(stacked.options().device(c10::kCPU), /*non_blocking=*/true);
  if (!stacked.is_cpu()) batch.copied.emplace(stacked.device().type()).record(batch.stream);
}

void take_in(const Batch& batch) {
  const size_t bytes = batch.on_host.element_size();
  const std::optional<FloatFormat> format = format_of(batch.type);
  for (int64_t index = 0; index < batch.on_host.numel(); ++index) {
    const char* number = static_cast<const char*>(batch.on_host.const_data_ptr()) + index * bytes;
    uint64_t sum = 0;
    std::memcpy(&sum, number, bytes);
    batch.results->numbers.push_back(format ? largest_magnitude({number, *format}) : shortened(sum, bytes));
  }
  batch.results->have_arrived = true;
}

}  // namespace

uint16_t Reading::classes() const {
  const double magnitude = number();
  if (std::isnan(magnitude)) return Operand::kNaN;
  if (magnitude >= kHugeMagnitude) return std::isinf(magnitude) ? Operand::kInf : Operand::kHuge;
  return magnitude == 0 ? Operand::kZero : magnitude == kUnknown ? Operand::kUnread : 0;
}

const c10::TensorImpl* numbers_of(const c10::TensorImpl* tensor) {
  if (tensor == nullptr || !format_of(type_of(tensor))) return nullptr;
  if (compat::is_subclass(tensor)) {
    const c10::TensorImpl* shard = local_shard_of != nullptr ? local_shard_of(tensor) : nullptr;
    return shard != nullptr && !compat::is_subclass(shard) ? numbers_of(shard) : nullptr;
  }
  const c10::DispatchKeySet keys = tensor->key_set_;
  if (keys.has_all(c10::sparse_ks))
    return numbers_of(static_cast<const at::SparseTensorImpl*>(tensor)->values_.unsafeGetTensorImpl());
  if (keys.has_all(c10::sparse_csr_ks))
    return numbers_of(static_cast<const at::SparseCsrTensorImpl*>(tensor)->values_.unsafeGetTensorImpl());
  // Where a graph's capture cannot be seen, CUDA is left alone.
  const bool is_in_reach = keys.has(c10::DispatchKey::CPU) || (keys.has(c10::DispatchKey::CUDA) && cuda_begin_capture);
  return is_in_reach && typeid(*tensor) == typeid(c10::TensorImpl) && !tensor->has_symbolic_sizes_strides_ &&
                 lies_in_its_storage(tensor)
             ? tensor
             : nullptr;
}

bool is_read_later(const c10::TensorImpl* numbers) {
  return !numbers->key_set_.has(c10::DispatchKey::CPU) || defers_host.load(std::memory_order_relaxed);
}

Reading read_magnitude(const c10::TensorImpl* numbers) {
  if (numbers == nullptr || numbers->numel_ == 0 || would_page_in(numbers)) return {};
  if (!is_read_later(numbers)) return {largest_magnitude(on_host(numbers)), format_flag(type_of(numbers))};
  return enqueue(numbers, [](const at::Tensor& tensor) { return at::linalg_vector_norm(tensor, HUGE_VAL); });
}

Reading read_digest(const c10::TensorImpl* numbers) {
  if (numbers == nullptr || c10::isComplexType(type_of(numbers))) return {};
  const size_t bytes = numbers->dtype().itemsize();
  if (numbers->numel_ == 0) return {0, format_flag(type_of(numbers))};
  if (would_page_in(numbers)) return {};
  // Mixing takes temporaries on a device. Among more numbers than this, so many move that no sum stays the same.
  constexpr int64_t kMostMixed = 65'536;
  const bool is_mixed = numbers->numel_ <= kMostMixed;
  if (!is_read_later(numbers))
    return {shortened(sum_of_bits(on_host(numbers), is_mixed), bytes), format_flag(type_of(numbers))};
  const ScalarType integer = bytes == 2 ? ScalarType::Short : bytes == 4 ? ScalarType::Int : ScalarType::Long;
  return enqueue(numbers, [&](const at::Tensor& tensor) {
    const at::Tensor bits = tensor.view(integer);
    return at::sum(is_mixed ? bits.add(bits).add_(1).mul_(bits) : bits, integer);
  });
}

void exchange_with_devices() {
  Devices& all = devices();
  if (!all.are_used || !may_use_devices()) return;
  std::list<Batch> open, sent;
  {
    const std::lock_guard lock(all.mutex);
    open.swap(all.open);
    sent.swap(all.sent);
    all.unsent = 0;
  }
  try {
    const Unobserved unobserved;
    for (; !sent.empty() && (!sent.front().copied || sent.front().copied->query()); sent.pop_front())
      take_in(sent.front());
    for (Batch& batch : open) send(batch);
  } catch (const std::exception&) {
    all.have_failed = true;  // The program will meet the device's error itself.
    for (const std::list<Batch>* batches : {&open, &sent}) {
      for (const Batch& batch : *batches) batch.results->have_arrived = true;
    }
    return;
  }
  const std::lock_guard lock(all.mutex);
  all.sent.splice(all.sent.begin(), sent);
  all.sent.splice(all.sent.end(), open);
}

bool has_many_unsent_readings() { return devices().unsent >= kManyUnsent; }

void prepare_readings(const Settings& settings) { defers_host = settings.defers_values; }

std::vector<SymbolPatch> capture_patches() {
  return {redirect("cudaStreamBeginCapture", begin_capture, cuda_begin_capture),
          redirect("cudaStreamEndCapture", end_capture, cuda_end_capture)};
}

}  // namespace gradblame::runtime
