// Optional notes from a C++ program to gradblame. Without the runtime, each call only tests a null pointer.
#pragma once

#include <cstddef>
#include <string_view>

// Weak, so that a program links and runs without the runtime. `tensor` is a c10::TensorImpl.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void gradblame_name_loss(void* tensor, const char* text, size_t size);
[[gnu::weak, gnu::visibility("default")]] void gradblame_name_step(const char* text, size_t size);
[[gnu::weak, gnu::visibility("default")]] void gradblame_expect_unused(void* tensor, const char* text, size_t size);
}

namespace gradblame {

// Names the tensor that backward will be called on.
template <class Tensor>
void name_loss(const Tensor& loss, std::string_view name) {
  if (gradblame_name_loss != nullptr && loss.defined())
    gradblame_name_loss(loss.unsafeGetTensorImpl(), name.data(), name.size());
}

// Names the work from here to the next call, such as "critic" or "warm-up".
inline void name_step(std::string_view name) {
  if (gradblame_name_step != nullptr) gradblame_name_step(name.data(), name.size());
}

// Says that a parameter may go without a gradient, which makes that warning a note.
template <class Tensor>
auto expect_unused(const Tensor& parameter, std::string_view reason)
    -> decltype(void(parameter.unsafeGetTensorImpl())) {
  if (gradblame_expect_unused != nullptr && parameter.defined())
    gradblame_expect_unused(parameter.unsafeGetTensorImpl(), reason.data(), reason.size());
}

// The same for all parameters of a module, given by its holder or by a pointer.
template <class Pointer>
auto expect_unused(const Pointer& module, std::string_view reason) -> decltype(void(module->parameters())) {
  if (gradblame_expect_unused == nullptr) return;
  for (const auto& parameter : module->parameters()) expect_unused(parameter, reason);
}

}  // namespace gradblame
