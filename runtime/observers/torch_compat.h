// Everything that depends on torch's version or on its private members. The recorder is compiled with
// -fno-access-control, and reads raw fields because many accessors can throw, lock or call Python.
#pragma once

#ifndef NDEBUG
#error "compile the recorder with NDEBUG: without it RecordFunction's layout differs from the library's"
#endif

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <cstring>
#include <mutex>
#include <span>
#include <typeinfo>

namespace gradblame::runtime::compat {

using torch::autograd::Node;
using NodePointer = decltype(torch::autograd::Edge::function);  // shared_ptr, later intrusive_ptr.

using Gradients = std::span<const c10::TensorImpl* const>;  // A node's inputs. Null for one that is undefined.

inline const c10::FunctionSchema* schema_of(const at::RecordFunction& record) {
  const auto* schema = std::get_if<at::RecordFunction::schema_ref_t>(&record.fn_);
  return schema != nullptr ? &schema->get() : nullptr;
}

// Finding an operator takes no lock that Python code can hold.
inline bool has_tag(const c10::FunctionSchema& schema, at::Tag tag) {
  const auto op = c10::Dispatcher::singleton().findOp(schema.operator_name());
  return op && op->hasTag(tag);
}

// These change a tensor's description and not its values.
inline bool only_describes(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::detach_" || name == "aten::requires_grad_" || name == "aten::record_stream";
}

inline torch::autograd::AutogradMeta* autograd_of(const c10::TensorImpl* tensor) {
  return static_cast<torch::autograd::AutogradMeta*>(tensor->autograd_meta_.get());
}

inline Node* node_of(const c10::TensorImpl* tensor) {
  const auto* meta = autograd_of(tensor);
  return meta != nullptr ? meta->grad_fn_.get() : nullptr;
}

inline bool requires_grad(const c10::TensorImpl* tensor) {
  const auto* meta = autograd_of(tensor);
  return meta != nullptr && meta->requires_grad();
}

// How many edges lead to a leaf, from all graphs that are alive. Another thread may be giving it a new accumulator.
inline uint64_t edges_to(const c10::TensorImpl* leaf) {
  const std::unique_lock lock(autograd_of(leaf)->mutex_, std::try_to_lock);
  return lock ? static_cast<uint64_t>(autograd_of(leaf)->grad_accumulator_.use_count()) : 0;
}

inline bool is_view(const c10::TensorImpl* tensor) {
  const auto* meta = autograd_of(tensor);
  return meta != nullptr && meta->is_view_;
}

inline c10::TensorImpl* gradient_of(const c10::TensorImpl* tensor) {
  const auto* meta = autograd_of(tensor);
  return meta != nullptr && meta->grad_.defined() ? meta->grad_.unsafeGetTensorImpl() : nullptr;
}

// Null for inference tensors.
inline const auto& counter_of(const c10::TensorImpl* tensor) { return tensor->version_counter_.version_counter_; }
inline uint32_t version_of(const c10::TensorImpl* tensor) {
  return tensor != nullptr && counter_of(tensor) ? counter_of(tensor)->version_.load() : 0;
}
using WeakCounter = c10::weak_intrusive_ptr<c10::VariableVersion::VersionCounter>;

inline c10::StorageImpl* storage_of(const c10::TensorImpl* tensor) { return tensor->storage_.unsafeGetStorageImpl(); }
// Torch did not allocate it: it is a mapped file, or another library's array.
inline bool is_foreign(const c10::StorageImpl* storage) { return !storage->resizable_; }
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
inline WeakStorage weak_storage_of(const c10::TensorImpl* tensor) { return tensor->storage_.getWeakStorageImpl(); }

// A tensor's handle that does not count as a reference.
struct Borrowed {
  explicit Borrowed(const c10::TensorImpl* impl)
      : tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(
            const_cast<c10::TensorImpl*>(impl))) {}
  ~Borrowed() { tensor.unsafeReleaseTensorImpl(); }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  at::Tensor tensor;
};

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
inline WeakTensor weak_tensor(const c10::TensorImpl* tensor) {
  return WeakTensor(Borrowed(tensor != nullptr ? tensor : c10::UndefinedTensorImpl::singleton()).tensor.impl_);
}

template <class Tensor>
void* python_object_of(const Tensor* tensor) {
  if constexpr (requires { tensor->pyobj_slot_.load_pyobj(); }) {
    return tensor->pyobj_slot_.load_pyobj();
  } else {
    return tensor->pyobj_slot_._unchecked_untagged_pyobj();
  }
}

inline c10::IntArrayRef sizes_of(const c10::TensorImpl* tensor) { return tensor->sizes_and_strides_.sizes_arrayref(); }
inline c10::IntArrayRef strides_of(const c10::TensorImpl* tensor) {
  return tensor->sizes_and_strides_.strides_arrayref();
}
inline int64_t offset_of(const c10::TensorImpl* tensor) { return tensor->storage_offset_; }
inline uint64_t bytes_of(const c10::TensorImpl* tensor) {
  return static_cast<uint64_t>(tensor->numel_) * tensor->dtype().itemsize();
}

inline bool is_subclass(const c10::TensorImpl* tensor) { return tensor->key_set_.has(c10::DispatchKey::Python); }

inline bool has_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

// torch.compile and torch.export run the program on fake tensors first. None of that happens to the real ones.
inline bool is_tracing() {
  return has_dispatch_mode() &&
         c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
}

inline bool is_builtin(const Node& node) {
  constexpr std::string_view kNamespace = "N5torch8autograd9generated";
  return std::strncmp(typeid(node).name(), kNamespace.data(), kNamespace.size()) == 0;
}

// AccumulateGrad's header includes every operator, which triples the build time. Its leaf follows the base class.
struct AccumulateGradLayout : Node {
  at::Tensor variable;
};

inline c10::TensorImpl* leaf_of(const Node& node) {
  if (node.sequence_nr() != UINT64_MAX ||
      std::string_view(typeid(node).name()) != "N5torch8autograd14AccumulateGradE") {
    return nullptr;
  }
  return static_cast<const AccumulateGradLayout&>(node).variable.unsafeGetTensorImpl();
}

// Whether something may change a node's inputs before it runs.
inline bool has_pre_hooks(const Node& node, const c10::TensorImpl* leaf) {
  const auto* meta = leaf != nullptr ? autograd_of(leaf) : nullptr;
  return !node.pre_hooks_.empty() || !node.tensor_pre_hooks_.empty() || !node.retains_grad_hooks_.empty() ||
         (meta != nullptr && !meta->hooks_.empty());
}

inline bool has_accumulation_hook(const c10::TensorImpl* leaf) {
  return autograd_of(leaf) != nullptr && autograd_of(leaf)->post_acc_grad_hooks_;
}

// Null if hooks keep the tensor, or if it was freed.
inline c10::TensorImpl* saved_tensor_of(const torch::autograd::SavedVariable& saved) {
  return saved.data_.defined() ? saved.data_.unsafeGetTensorImpl() : nullptr;
}

inline bool fails_version_check(const torch::autograd::SavedVariable& saved) {
  const auto& counter = counter_of(saved.data_.unsafeGetTensorImpl());
  return counter && counter->version_ != saved.saved_version_;
}

// Calls `visit` for each defined tensor in an argument, without copying one: a copy can take the GIL.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor().unsafeGetTensorImpl());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (!item.isTensor() && !item.isList() && !item.isNone()) break;
      for_each_tensor(item, visit);
    }
  }
}

}  // namespace gradblame::runtime::compat
