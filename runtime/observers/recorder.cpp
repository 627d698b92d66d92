// Installs the observers in torch, and takes them out again.
#include "runtime/recorder.h"

#include "runtime/core/stacks.h"
#include "runtime/ledger/ledger.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/observers.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/cuda_calls.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

std::mutex callback_mutex;
std::optional<at::CallbackHandle> callback_handle;
std::atomic<bool> is_unregistered{false};
std::atomic<bool> engine_has_asked{false};  // So this build of torch calls its own functions through the patched slots.
std::optional<at::StepCallbacks> (*torch_callbacks_unless_empty)(at::RecordScope) = nullptr;
at::StepCallbacks (*torch_callbacks)(at::RecordScope) = nullptr;

// Torch asks whether anyone listens without naming the operator, but each has call sites of its own. Those that were
// seen to call an ordinary op need no callback while only collectives are recorded.
class PlainCallSites {
 public:
  bool contains(const void* site) const { return sites_[place_of(site)].load(std::memory_order_relaxed) == site; }
  void add(const void* site) { sites_[place_of(site)].store(site, std::memory_order_relaxed); }

 private:
  static constexpr size_t kPlaces = 1U << 14;
  static size_t place_of(const void* site) { return (reinterpret_cast<uintptr_t>(site) >> 4) % kPlaces; }

  std::array<std::atomic<const void*>, kPlaces> sites_{};
};

PlainCallSites plain_call_sites;
thread_local const void* asking_site = nullptr;

void begin_light_record(const at::RecordFunction& record) {
  const c10::FunctionSchema* schema = compat::schema_of(record);
  if (schema == nullptr) return;
  if (schema->name().starts_with("aten::")) plain_call_sites.add(asking_site);
  if (!schema->name().starts_with("c10d::") || compat::is_tracing()) return;
  with_session([&](Session& session) { record_collective(session, *schema, record); });
  values::before_unseen_writes(record);
}

std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& record) {
  if (!recording()) return nullptr;
  if (record.scope() == at::RecordScope::BACKWARD_FUNCTION) return begin_node_record(record);
  Light::skips_ops() ? begin_light_record(record) : begin_record(record);
  return nullptr;
}

void on_end(const at::RecordFunction& record, at::ObserverContext* context) {
  if (record.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    end_node_record(record, context);
  } else {
    end_record(record);
  }
}

bool is_ours(const at::StepCallbacks::StartEndPair& callback) { return callback.start_ == on_begin; }

bool only_ours(const at::StepCallbacks& callbacks) {
  return callbacks.callbacks_.size() == 1 && is_ours(callbacks.callbacks_[0]);
}

bool is_wanted(at::RecordScope scope, const void* site) {
  if (scope == at::RecordScope::BACKWARD_FUNCTION) return !this_thread().declines_node;
  const bool is_light = Light::skips_ops();
  if (scope != at::RecordScope::FUNCTION || (is_light && plain_call_sites.contains(site)) || this_thread().muted)
    return false;
  if (is_light) asking_site = site;
  return true;
}

void add_ours(at::StepCallbacks& callbacks) {
  if (std::ranges::any_of(callbacks.callbacks_, is_ours)) return;
  callbacks.callbacks_.push_back({on_begin, on_end});
  callbacks.needs_inputs_ = true;
  callbacks.needs_outputs_ = callbacks.needs_outputs_ || !Light::skips_ops();
}

bool may_add_ours() { return is_unregistered && at::isRecordFunctionEnabled(); }

// Six of seven callbacks are for ops nested in another, and torch boxes all their arguments before the callback can
// decline. Torch asks these functions first, so a muted thread answers "nobody listens", unless a profiler does.
std::optional<at::StepCallbacks> callbacks_unless_empty(at::RecordScope scope) {
  std::optional<at::StepCallbacks> callbacks = torch_callbacks_unless_empty(scope);
  if (!recording() || !is_wanted(scope, __builtin_return_address(0))) {
    if (callbacks && only_ours(*callbacks)) callbacks.reset();
  } else if (may_add_ours()) {
    add_ours(callbacks ? *callbacks : callbacks.emplace(at::RecordFunction::currentThreadId(), scope));
  }
  return callbacks;
}

// The scopes that are not operators. The engine opens one around each node, with a name that it builds each time.
at::StepCallbacks callbacks(at::RecordScope scope) {
  at::StepCallbacks found = torch_callbacks(scope);
  if (scope != at::RecordScope::FUNCTION) return found;
  const ThreadState& thread = this_thread();
  const bool is_engines = thread.nodes.empty() && !thread.muted && in_backward();
  if (is_engines && torch_callbacks_unless_empty != nullptr) engine_has_asked.store(true, std::memory_order_relaxed);
  if (Light::skips_ops() || thread.muted || is_engines || !recording()) {
    if (only_ours(found)) found.callbacks_.clear();
  } else if (may_add_ours()) {
    add_ours(found);
  }
  return found;
}

void remove_callback() {
  if (callback_handle) at::removeCallback(*std::exchange(callback_handle, std::nullopt));
}

struct Capability {
  std::vector<SymbolPatch> patches;
  std::optional<trace::Observation> gives;
};

std::vector<Capability> capabilities() {
  return {{saved_read_patches(), trace::Observation::SavedReads},
          {switch_patches(), trace::Observation::Switches},
          {reducer_patches(), trace::Observation::Reducer},
          {engine_patches(), std::nullopt},
          {ledger::patches(), trace::Observation::Audits},
          {cuda::patches(), std::nullopt},
          {{redirect("_ZN2at27getStepCallbacksUnlessEmptyE", callbacks_unless_empty, torch_callbacks_unless_empty),
            redirect("_ZN2at16getStepCallbacksE", callbacks, torch_callbacks)},
           std::nullopt}};
}

void patch_torch() {
  std::vector<SymbolPatch> all;
  for (const Capability& capability : capabilities())
    all.insert(all.end(), capability.patches.begin(), capability.patches.end());
  apply_patches(all);
}

// What can be observed in this build of torch.
void note_observations(Settings& settings) {
  for (const Capability& capability : capabilities()) {
    const bool whole =
        std::ranges::all_of(capability.patches, [](const SymbolPatch& patch) { return *patch.original != nullptr; });
    if (whole && capability.gives) trace::add_observation(settings.properties, *capability.gives);
  }
  trace::add_observation(settings.properties, trace::Observation::GradientHistory);
  trace::add_observation(settings.properties, trace::Observation::Changes);
  if (settings.values == ValueChecks::Off) return;
  trace::add_observation(settings.properties, trace::Observation::Values);
  trace::add_observation(settings.properties, trace::Observation::StepNumbers);
}

void begin_afresh(Settings settings) {
  note_observations(settings);
  Light::reset();
  ledger::has_open_audit = false;
  snapshots::follows_values = false;
  values::checks = settings.values;
  values::Coverage::reset();
  batches::reset();
  begin_session(std::move(settings));
}

}  // namespace

void resume_after_fork(Settings settings) { begin_afresh(std::move(settings)); }

void start(Settings settings) {
  patch_torch();
  begin_afresh(std::move(settings));
  const std::lock_guard lock(callback_mutex);
  is_unregistered = false;
  if (callback_handle) return;
  callback_handle = at::addGlobalCallback(at::RecordFunctionCallback(on_begin, on_end)
                                              .needsInputs(true)
                                              .needsOutputs(true)
                                              .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

// Torch rebuilds its list of callbacks for each node of a backward, so even one that declines is costly. Once a
// backward has shown which libraries the program uses, the callback is only added where torch asks for it.
void unregister_callback() {
  patch_new_objects();
  if (is_unregistered || !engine_has_asked) return;
  const std::lock_guard lock(callback_mutex);
  if (!recording()) return;
  is_unregistered = true;  // First, or another thread's op could fall in between.
  remove_callback();
}

void stop(std::optional<int> exit_status) {
  ledger::finish();
  values::finish();
  exit_status ? end_session_for_exit(*exit_status) : end_session();
  const std::lock_guard lock(callback_mutex);
  remove_callback();
  remove_patches();
}

bool is_in_training_code() { return this_thread().recorded && at_top_level() && !in_backward(); }

}  // namespace gradblame::runtime
