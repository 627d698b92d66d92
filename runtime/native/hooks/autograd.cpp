// Calls of backward() and grad(), and custom Functions, for which torch itself makes no record.
#include <ATen/FuncTorchTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/native/native.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime::native {
namespace {

using torch::autograd::variable_list;

decltype(&torch::autograd::backward) torch_backward = nullptr;
decltype(&torch::autograd::grad) torch_grad = nullptr;
decltype(&at::functorch::functorchTLSAccessor) torch_functorch_state = nullptr;

std::vector<c10::TensorImpl*> defined_in(const variable_list& tensors) {
  std::vector<c10::TensorImpl*> found;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) found.push_back(tensor.unsafeGetTensorImpl());
  }
  return found;
}

template <class Run>
auto run_backward(const variable_list& roots, const variable_list& requested, uint32_t flags, Run run) {
  patch_new_objects();
  with_session(tell_modules);
  const auto moved = c10::make_scope_exit([] { with_session(note_gradients_moved); });
  std::optional<BackwardCall> call(std::in_place, defined_in(roots), defined_in(requested), flags);
  try {
    return run(*call);
  } catch (const std::exception&) {
    call->failed(current_exception_text());
    call.reset();  // An exception that nobody catches unwinds nothing.
    throw;
  }
}

void backward(const variable_list& roots, const variable_list& seeds, std::optional<bool> retain, bool create,
              const variable_list& inputs) {
  run_backward(roots, inputs, retain.value_or(create) ? flag::kKeepsGraph : 0,
               [&](BackwardCall&) { torch_backward(roots, seeds, retain, create, inputs); });
}

variable_list grad(const variable_list& roots, const variable_list& inputs, const variable_list& seeds,
                   std::optional<bool> retain, bool create, bool allow_unused) {
  return run_backward(roots, inputs, flag::kReturnsGrads | (retain.value_or(create) ? flag::kKeepsGraph : 0),
                      [&](BackwardCall& call) {
                        variable_list gradients = torch_grad(roots, inputs, seeds, retain, create, allow_unused);
                        if (!create) call.returned_without_graph(defined_in(gradients));
                        return gradients;
                      });
}

// A record like the one that torch makes of a Python Function. Only the observers see it, and no profiler does.
struct OpenApply {
  const void* frame;
  OpenApply* outer;
  at::RecordFunction record{at::StepCallbacks()};
};

thread_local OpenApply* innermost_apply = nullptr;

// Function::apply is inline. This is the first thing that it calls, and nothing else in a program does.
auto& begin_apply() {
  innermost_apply = new OpenApply{__builtin_frame_address(0), innermost_apply};
  innermost_apply->record.fn_ = std::string("Function");
  innermost_apply->record.sequence_nr_ = 0;
  if (c10::GradMode::is_enabled()) record_this_thread();
  begin_record(innermost_apply->record);
  return torch_functorch_state();
}

void end_apply() {
  if (innermost_apply == nullptr) return;
  const std::unique_ptr<OpenApply> ended(std::exchange(innermost_apply, innermost_apply->outer));
  end_record(ended->record);
}

void describe_apply(const variable_list& inputs, const compat::Node* node) {
  with_session([&](Session& session) {
    auto& functions = this_thread(session).functions;
    if (innermost_apply == nullptr || functions.empty() || functions.back().record != &innermost_apply->record) return;
    for (c10::TensorImpl* input : defined_in(inputs)) functions.back().event.inputs.push_back(identify(session, input));
    if (node == nullptr) return;
    auto& name = session.table<std::unordered_map<const std::type_info*, trace::StringId>>()[&typeid(*node)];
    if (name == 0) {
      const std::string type = c10::demangle(typeid(*node).name());  // torch::autograd::CppNode<Name>
      const size_t end = type.find_first_of("<>", type.find('<') + 1), begin = type.find_last_of(":<", end - 1) + 1;
      name = session.intern(type.substr(begin, end - begin));
    }
    functions.back().event.name = name;
  });
}

using Outputs = torch::autograd::optional_variable_list;

// The last thing that Function::apply calls. The parameters after the node differ between versions of torch.
template <class... Rest>
struct WrapOutputs {
  static inline Outputs (*original)(const variable_list&, Rest...) = nullptr;

  static Outputs replacement(const variable_list& inputs, Rest... rest) {
    describe_apply(inputs, std::get<3>(std::tie(rest...)).get());
    const auto ended = c10::make_scope_exit([] { end_apply(); });
    return original(inputs, std::forward<Rest>(rest)...);
  }
};

template <class... Rest>
WrapOutputs<Rest...> hook_for(Outputs (*)(const variable_list&, Rest...));

}  // namespace

void close_functions_below(const void* frame) {
  while (innermost_apply != nullptr && innermost_apply->frame <= frame) end_apply();
}

std::vector<SymbolPatch> autograd_patches() {
  using Hook = decltype(hook_for(&torch::autograd::_wrap_outputs));
  return {redirect("_ZN5torch8autograd8backwardE", backward, torch_backward),
          redirect("_ZN5torch8autograd4gradE", grad, torch_grad),
          redirect("_ZN2at9functorch20functorchTLSAccessorE", begin_apply, torch_functorch_state).only_from_program(),
          redirect("_ZN5torch8autograd13_wrap_outputsE", Hook::replacement, Hook::original).only_from_program()};
}

}  // namespace gradblame::runtime::native
