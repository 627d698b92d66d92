// Replaces each CUDA kernel of ATen by the CPU's kernel on the same memory, which memory.cpp keeps on the host.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <set>

#include "stand_in.h"

namespace {
using torch::jit::Stack;

struct Quiet {
  at::DisableRecordFunctionGuard no_callbacks;
  c10::impl::ExcludeDispatchKeyGuard no_layers{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset | c10::python_ks};
};

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  if (tensor.numel() == 0)
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  return at::from_blob(stand_in_readable(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.options().device(at::kCPU));
}

template <class Change>
c10::IValue mapped(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) list.set(index, mapped(list.get(index), change));
  return list;
}

std::vector<at::Tensor> tensors_in(const Stack& values) {
  std::vector<at::Tensor> all;
  for (const c10::IValue& each : values)
    mapped(each, [&](const at::Tensor& tensor) { return all.emplace_back(tensor); });
  return all;
}

// The device of the op, after the checks that a CUDA kernel would make.
c10::Device device_of(const std::string& name, const Stack& given) {
  const bool may_mix = name.find("index") != name.npos || name.starts_with("aten::_foreach_");
  std::optional<c10::Device> device;
  for (const at::Tensor& tensor : tensors_in(given)) {
    if (tensor.is_cpu() && (may_mix || tensor.dim() == 0)) continue;
    TORCH_CHECK(may_mix || device.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device: ", name);
    device = tensor.device();
  }
  for (const c10::IValue& each : given)
    TORCH_CHECK(!each.isGenerator() || each.toGenerator().device().is_cuda(),
                "Expected a 'cuda' device type for generator");
  return device.value_or(at::kCUDA);
}

Stack computed(const c10::OperatorHandle& op, Stack values) {
  const std::string& name = op.schema().name();
  std::optional<at::ScalarType> wanted;
  // Only CUDA's softmax goes from half to float.
  if (name.ends_with("_softmax") && values.size() == 3 && values[2].isBool() && values[2].toBool())
    values = {values[0].toTensor().to(at::kFloat), values[1], false};
  if (name.ends_with("_softmax_backward_data") && values.size() == 4)
    wanted = std::exchange(values[3], values[0].toTensor().scalar_type()).toScalarType();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &values);
  if (wanted) values[0] = values[0].toTensor().to(*wanted);
  return values;
}

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const Quiet quiet;
  const auto& arguments = op.schema().arguments();
  const Stack given = torch::jit::pop(*stack, arguments.size());
  const c10::Device device = device_of(op.schema().name(), given);
  Stack host, scratch;
  for (size_t index = 0; index < given.size(); ++index) {
    const c10::IValue& each = given[index];
    host.push_back(each.isGenerator() && each.toGenerator().device().is_cuda() ? c10::IValue()
                   : each.isDevice()                                           ? c10::Device(at::kCPU)
                                                                               : mapped(each, on_host));
    // A capture only needs the results' shapes, and must change nothing.
    const bool is_copied = stand_in_is_capturing() && arguments[index].alias_info();
    scratch.push_back(is_copied ? mapped(host.back(), [](const at::Tensor& tensor) { return tensor.clone(); })
                                : host.back());
  }
  const Stack results = computed(op, scratch);
  // CUDA's foreach kernels count their writes themselves.
  if (op.schema().name().starts_with("aten::_foreach_") && op.schema().is_mutable()) {
    for (const at::Tensor& written : tensors_in({given[0]})) written.unsafeGetTensorImpl()->bump_version();
  }
  Stack made;
  for (size_t index = 0; index < results.size(); ++index) {
    if (const c10::AliasInfo* alias = op.schema().returns()[index].alias_info()) {
      size_t same = 0;
      while (!arguments[same].alias_info() || *arguments[same].alias_info() != *alias) ++same;
      if (given[same].isTensor() && given[same].toTensor().sizes() != scratch[same].toTensor().sizes())
        host[same] =
            on_host(given[same].toTensor().resize_(scratch[same].toTensor().sizes())).copy_(scratch[same].toTensor());
      made.push_back(given[same]);
      continue;
    }
    made.push_back(mapped(results[index], [&](const at::Tensor& tensor) {
      const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
      at::Tensor result = at::empty_strided(dense.sizes(), dense.strides(), tensor.options().device(device));
      if (!stand_in_is_capturing()) on_host(result).copy_(dense);
      return result;
    }));
  }
  stack->insert(stack->end(), made.begin(), made.end());
  if (!stand_in_is_capturing()) return;
  for (c10::IValue& each : made) each = mapped(each, on_host);
  stand_in_do([op, host, targets = tensors_in(made)] {
    const Quiet quiet;
    const std::vector<at::Tensor> again = tensors_in(computed(op, host));
    for (size_t index = 0; index < targets.size(); ++index) targets[index].copy_(again[index]);
  });
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  at::native::copy_(to, from, non_blocking);  // For its streams, events and waits. Its kernel does nothing.
  const Quiet quiet;
  stand_in_do([to = on_host(to), from = on_host(from)] {
    const Quiet quiet;
    to.copy_(from);
  });
  return to;
}
}  // namespace

extern "C" void stand_in_install_kernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  const std::set<std::string> kept = {"aten::empty",
                                      "aten::empty_strided",
                                      "aten::resize_",
                                      "aten::set_",
                                      "aten::is_set_to",
                                      "aten::_local_scalar_dense",
                                      "aten::record_stream",
                                      "aten::is_pinned",
                                      "aten::_fused_sdp_choice",
                                      "aten::_efficientzerotensor"};
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || kept.contains(name.name) ||
        !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))
      continue;
    const auto& returns = op->schema().returns();
    if (!returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite()) continue;  // A view.
    library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
  library->impl("aten::copy_", copy);
}
