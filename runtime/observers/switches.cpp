// Observes what dispatches no op: grad-mode switches, requires_grad and reading `.data`.
#include <c10/core/AutogradState.h>
#include <unistd.h>

#include "runtime/core/stacks.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime {
namespace {

constexpr size_t kMaxSuspendedSwitches = 32;

void (*torch_set_grad_mode)(bool) = nullptr;
void (*torch_set_autograd_state)(c10::AutogradState) = nullptr;
void (*torch_set_requires_grad)(c10::TensorImpl*, bool) = nullptr;
at::TensorBase (*torch_variable_data)(const at::TensorBase*) = nullptr;

// Keeps the innermost block, because the outermost may be the Function's own, as a checkpoint's is.
void note_switch_inside_function(ThreadState& thread, StackId stack, StackTraits traits) {
  if (!traits.switches_grad_mode) return;
  thread_local std::vector<StackId> blocks;
  blocks.resize(static_cast<size_t>(thread.function_grad_off_depth));
  if (!traits.leaves_block) {
    if (blocks.size() < kMaxSuspendedSwitches) blocks.push_back(stack);
  } else if (!blocks.empty()) {
    blocks.pop_back();
  }
  thread.function_grad_off_depth = static_cast<int>(blocks.size());
  thread.function_grad_off_at = blocks.empty() ? 0 : blocks.back();
}

// Leaving an enable_grad block switches grad mode off too, but the line to blame is the one that did so first.
void note_switch(Session& session, bool was_on, bool is_on) {
  ThreadState& thread = this_thread(session);
  const StackId stack = current_stack(session);
  const StackTraits traits = session.table<Stacks>().traits(stack);
  auto& suspended = thread.suspended_grad_off;
  if (!thread.functions.empty()) {
    if (!was_on && !is_on) note_switch_inside_function(thread, stack, traits);
  } else if (is_on) {
    if (!traits.switches_grad_mode || traits.leaves_block) return;
    if (suspended.size() == kMaxSuspendedSwitches) suspended.erase(suspended.begin());
    suspended.push_back(thread.grad_off_at);
  } else if (!traits.leaves_block) {
    thread.grad_off_at = stack;
  } else if (!suspended.empty()) {
    thread.grad_off_at = suspended.back();
    suspended.pop_back();
  }
}

void observe_switch(bool is_on) {
  const ThreadState& thread = this_thread();
  if (thread.muted || thread.op_record != nullptr || (Light::skips_ops() && in_backward())) return;
  const bool was_on = c10::GradMode::is_enabled();
  if ((was_on == is_on && thread.functions.empty()) || !at_top_level()) return;
  // The main thread may switch grad mode off for good before it has built anything.
  if ((!thread.recorded && (is_on || gettid() != getpid())) || (in_backward() && thread.nodes.empty())) return;
  with_session([&](Session& session) { note_switch(session, was_on, is_on); });
}

void set_grad_mode(bool enabled) {
  observe_switch(enabled);
  torch_set_grad_mode(enabled);
}

void set_autograd_state(c10::AutogradState state) {
  if (state.get_inference_mode() && !c10::InferenceMode::is_enabled()) observe_switch(state.get_grad_mode());
  torch_set_autograd_state(state);
}

void set_requires_grad(c10::TensorImpl* tensor, bool wanted) {
  const bool changes = compat::requires_grad(tensor) != wanted;
  torch_set_requires_grad(tensor, wanted);
  if (!changes || !at_top_level() || in_backward()) return;
  with_session([&](Session& session) {
    this_thread(session).recorded = true;
    session.emit({.kind = Kind::RequiresGrad,
                  .stack = current_stack(session),
                  .inputs = {session.table<Identities>().describe(tensor)}});
  });
}

at::TensorBase variable_data(const at::TensorBase* self) {
  at::TensorBase alias = torch_variable_data(self);
  if (!Light::skips_ops() && at_top_level() && this_thread().recorded && !in_backward() && alias.defined()) {
    record_data_alias(self->unsafeGetTensorImpl(), alias.unsafeGetTensorImpl());
  }
  return alias;
}

}  // namespace

StackId grad_off_site(const ThreadState& thread) {
  const bool off_only_for_function = !thread.functions.empty() && thread.functions.front().began_with_grad;
  return off_only_for_function ? thread.function_grad_off_at : thread.grad_off_at;
}

std::vector<SymbolPatch> switch_patches() {
  return {redirect("_ZN3c108GradMode11set_enabledE", set_grad_mode, torch_set_grad_mode),
          redirect("_ZN3c1013AutogradState13set_tls_stateE", set_autograd_state, torch_set_autograd_state),
          redirect("_ZN3c1010TensorImpl17set_requires_gradE", set_requires_grad, torch_set_requires_grad),
          redirect("_ZNK2at10TensorBase13variable_dataE", variable_data, torch_variable_data)};
}

}  // namespace gradblame::runtime
