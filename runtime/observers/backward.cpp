// Observes backward: its calls, the gradients that arrive and the node that fails.
#include <unordered_set>

#include "runtime/core/stacks.h"
#include "runtime/ledger/audits.h"
#include "runtime/ledger/ledger.h"
#include "runtime/metrics/metrics.h"
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/node_origins.h"
#include "runtime/observers/observers.h"
#include "runtime/observers/old_graphs.h"
#include "runtime/observers/replicas.h"
#include "runtime/observers/writes.h"
#include "runtime/recorder.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/cuda_calls.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

// Shared by all threads, because on CUDA the nodes run on other threads than the call.
struct BackwardState {
  struct FlatView {
    uint64_t sequence;
    trace::TensorId parameter;
  };

  std::vector<bool> busy_lanes{true};  // Lane 0 is that of device threads, which call no backward themselves.
  std::vector<std::pair<uint32_t, StackId>> calls;  // Those in progress, by lane. Device threads serve the newest.
  bool saw_clearing = false;
  Ordinal failed_op = 0;
  std::vector<Operand> behind_failure;
  // FSDP1 has one leaf for many parameters. The nodes of its views tell which of them got a gradient.
  ska::flat_hash_map<const compat::Node*, FlatView> flat_views;
};

constexpr size_t kMaxFlatViews = 1U << 18;
std::atomic<bool> has_flat_views{false};
std::atomic<uint64_t> leaves_reached{0};  // By all backwards so far.

// Of a gradient whose values are of interest.
struct Arrival {
  Operand parameter{};
  Ordinal event = 0;
};

Arrival emit_gradient(Session& session, Operand leaf, bool defined, bool follows_clearing = false, uint32_t flags = 0) {
  thread_local Event event{.kind = Kind::Gradient};
  event.flags = flags | (defined ? 0 : flag::kUndefined);
  event.value = follows_clearing ? 1 : 0;
  event.other = this_thread(session).lane;
  event.inputs.assign(1, leaf);
  if (defined && leaf.has(Operand::kLasting)) session.table<Light>().note(leaf.id);
  const Ordinal ordinal = session.emit(event);
  return defined && leaf.has(Operand::kLasting) ? Arrival{leaf, ordinal} : Arrival{};
}

// The lowest free one, so that steps repeat whichever thread runs them.
uint32_t take_lane(std::vector<bool>& busy) {
  const auto lane = static_cast<uint32_t>(std::find(busy.begin(), busy.end(), false) - busy.begin());
  if (lane == busy.size()) busy.push_back(true);
  busy[lane] = true;
  return lane;
}

StackId stack_of_served_backward(Session& session) {
  const auto& calls = session.table<BackwardState>().calls;
  return calls.empty() || this_thread(session).lane != 0 || !in_backward() ? 0 : calls.back().second;
}

// While an optimizer steps, its Step events tell of the updates.
void watch_for_update(Session& session, const c10::TensorImpl* leaf, Identities::Entry& entry) {
  if (!std::exchange(entry.awaits_update, true) || (entry.declared && session.table<Rounds>().is_step_overdue()))
    session.table<Writes>().watch(leaf, session.table<Identities>().describe(leaf));
}

Arrival record_arrival(Session& session, const c10::TensorImpl* leaf, bool defined, uint32_t flags = 0) {
  auto& identities = session.table<Identities>();
  if (identities.find(leaf) == nullptr) return {};
  const Operand operand = identities.describe(leaf);
  defined = defined && operand.has(Operand::kRequiresGrad);  // A leaf that was frozen after forward drops it.
  if (Replicas::exist && session.table<Replicas>().take_only_zeros(leaf)) {
    session.emit({.kind = Kind::Gradient,
                  .flags = flag::kUndefined | flag::kZeroFilled,
                  .other = this_thread(session).lane,
                  .inputs = {operand}});
    return {};
  }
  Identities::Entry& entry = identities.entry(leaf);
  const c10::TensorImpl* earlier = compat::gradient_of(leaf);
  const Identities::Entry* known = earlier != nullptr && entry.declared ? identities.find(earlier) : nullptr;
  const bool was_replaced = earlier != nullptr && entry.declared && (known == nullptr || !known->is_gradient);
  const bool follows_clearing = defined && entry.got_gradient && (earlier == nullptr || was_replaced);
  const Arrival arrival = emit_gradient(session, operand, defined, follows_clearing, flags);
  if (!defined) return {};
  if (follows_clearing && earlier == nullptr && entry.declared) session.table<BackwardState>().saw_clearing = true;
  if (entry.declared && entry.got_gradient) session.table<Habits>().note_arrival(follows_clearing);
  metrics::note_arrival(session, entry, earlier == nullptr);
  entry.got_gradient = true;
  watch_for_update(session, leaf, entry);
  if (session.settings().counts_updates) session.table<Writes>().await_update(leaf);
  return arrival;
}

Arrival record_flat_view_arrival(Session& session, const compat::Node& node, bool defined) {
  const auto& views = session.table<BackwardState>().flat_views;
  const auto view = views.find(&node);
  if (view == views.end() || view->second.sequence != node.sequence_nr()) return {};
  return emit_gradient(session, {view->second.parameter, Operand::kLasting | Operand::kRequiresGrad}, defined);
}

std::vector<const c10::TensorImpl*> leaves_behind(std::vector<const compat::Node*> open) {
  std::vector<const c10::TensorImpl*> leaves;
  std::erase(open, nullptr);
  for (std::unordered_set<const compat::Node*> seen(open.begin(), open.end()); !open.empty();) {
    const compat::Node* node = open.back();
    open.pop_back();
    if (const c10::TensorImpl* leaf = compat::leaf_of(*node)) leaves.push_back(leaf);
    for (const auto& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) open.push_back(edge.function.get());
    }
  }
  return leaves;
}

void mark_gradient_of(Session& session, const c10::TensorImpl* leaf) {
  auto& identities = session.table<Identities>();
  const Identities::Entry* entry = identities.find(leaf);
  const c10::TensorImpl* gradient = compat::gradient_of(leaf);
  if (entry == nullptr || !entry->declared || gradient == nullptr) return;
  if (values::are_checked()) metrics::note_gradient(session, entry->id, gradient);
  identities.mark_gradient(gradient, entry->id);
}

// Compiled autograd runs a backward as one graph, and no node. What it gave the leaves is read from their .grad.
void record_compiled_arrivals(Tensors roots) {
  std::vector<const compat::Node*> nodes(roots.size());
  std::ranges::transform(roots, nodes.begin(), compat::node_of);
  for (const c10::TensorImpl* leaf : leaves_behind(std::move(nodes))) {
    const c10::TensorImpl* gradient = compat::gradient_of(leaf);
    Arrival arrival;
    with_session([&](Session& session) {
      arrival = record_arrival(session, leaf, gradient != nullptr, flag::kCompiled);
      mark_gradient_of(session, leaf);
    });
    if (arrival.event != 0 && values::are_checked())
      values::note_compiled_arrival(gradient, arrival.parameter, arrival.event);
  }
}

}  // namespace

void record_failed_node(const compat::Node& failed) {
  with_session([&](Session& session) {
    auto& state = session.table<BackwardState>();
    if (state.failed_op != 0) return;  // An inner backward's node failed first.
    const auto& origins = session.table<NodeOrigins>();
    const bool is_unnumbered = NodeOrigins::is_unnumbered(failed) && compat::leaf_of(failed) == nullptr;
    state.failed_op = is_unnumbered ? origins.op_of_unnumbered(failed) : origins.op_of(failed);
    // One that lies inside an op runs at once after the node that follows it there.
    const auto [maker, sequence] = this_thread(session).last_numbered_node;
    if (is_unnumbered && state.failed_op == 0) state.failed_op = origins.op_of(maker, sequence);
    for (const c10::TensorImpl* leaf : leaves_behind({&failed}))
      state.behind_failure.push_back(session.table<Identities>().describe(leaf));
  });
}

bool is_node_wanted_when_light(const compat::Node* node) {
  return node == nullptr || compat::leaf_of(*node) != nullptr || has_flat_views || Replicas::exist ||
         OldGraphs::is_counting || (cuda::captures_begun > 0 && !compat::is_builtin(*node));
}

void begin_node(ThreadState& thread, const compat::Node& node, compat::Gradients gradients, const void* observer) {
  thread.recorded = true;
  thread.nodes.push_back({observer, &node, thread.muted});
  if (!NodeOrigins::is_unnumbered(node)) thread.last_numbered_node = {node.thread_id(), node.sequence_nr()};
  const c10::TensorImpl* leaf = compat::leaf_of(node);
  const bool is_defined = std::ranges::any_of(gradients, std::identity());
  Arrival arrival;
  if (leaf != nullptr) {
    leaves_reached.fetch_add(1, std::memory_order_relaxed);
    with_session([&](Session& session) { arrival = record_arrival(session, leaf, is_defined); });
  } else if (has_flat_views.load(std::memory_order_relaxed)) {
    with_session([&](Session& session) { arrival = record_flat_view_arrival(session, node, is_defined); });
  }
  if (arrival.event != 0 && values::are_checked())
    values::note_arrival(node, gradients[0], arrival.parameter, arrival.event);
  if (ledger::is_auditing()) {
    if (arrival.event != 0) ledger::note_arrival(leaf, arrival.parameter.id, gradients[0]);
    ledger::begin_node(node, gradients);
  }
  if (values::may_check_ops() && !Light::skips_ops()) values::begin_node(node, gradients);
  const bool is_builtin = leaf == nullptr && compat::is_builtin(node);
  if (leaf == nullptr && !is_builtin && batches::hold_any())
    node.name().starts_with("CompiledFunction") ? values::release_held() : values::before_unseen_writes(gradients);
  if (leaf == nullptr && Replicas::exist.load(std::memory_order_relaxed))
    with_session([&](Session& session) { session.table<Replicas>().note_node(node, gradients); });
  if (OldGraphs::is_counting.load(std::memory_order_relaxed)) {
    const auto references = static_cast<size_t>(torch::autograd::get_current_node().use_count());
    with_session([&](Session& session) { session.table<OldGraphs>().note_node(node, references); });
  }
  const auto is_subclass = [](const c10::TensorImpl* each) { return each != nullptr && compat::is_subclass(each); };
  // The first gradient of a leaf is only handed over.
  const bool writes_nothing = leaf != nullptr && compat::gradient_of(leaf) == nullptr && !ledger::is_auditing() &&
                              !compat::has_accumulation_hook(leaf);
  thread.muted =
      (is_builtin || writes_nothing) && std::ranges::none_of(gradients, is_subclass) && !c10::GradMode::is_enabled();
}

void end_node(ThreadState& thread, const void* observer, bool has_failed) {
  if (thread.nodes.empty() || thread.nodes.back().observer != observer) return;
  const ThreadState::OpenNode open = thread.nodes.back();
  thread.nodes.pop_back();
  thread.muted = open.was_muted;
  if (thread.values) values::end_node();
  const auto& node = *static_cast<const compat::Node*>(open.node);
  if (has_failed) {
    record_failed_node(node);
  } else if (const c10::TensorImpl* leaf = compat::leaf_of(node)) {
    with_session([&](Session& session) { mark_gradient_of(session, leaf); });
  }
}

BackwardCall::BackwardCall(Tensors roots, Tensors requested, uint32_t flags, const std::vector<uint64_t>& root_nodes)
    : flags_(flags | (in_backward() ? flag::kInBackward : 0)) {
  if (!at_top_level()) return;
  with_session([&](Session& session) {
    ThreadState& thread = this_thread(session);
    thread.recorded = true;
    if (!in_backward()) thread.lane = take_lane(session.table<BackwardState>().busy_lanes);
    Event event{.kind = Kind::BackwardBegin, .flags = flags_, .stack = current_stack(session), .other = thread.lane};
    if (Light::skips_ops()) event.flags |= flag::kLight;
    if (values::leaves_ops_unread()) event.flags |= flag::kUnreadResult;
    for (c10::TensorImpl* root : roots) event.inputs.push_back(identify(session, root));
    for (const uint64_t sequence : root_nodes) {
      const Operand root{session.table<Identities>().new_id(), Operand::kRequiresGrad | Operand::kFloating};
      const Ordinal op = session.table<NodeOrigins>().op_on_this_thread(sequence);
      session.emit({.kind = Kind::Adopted, .value = session.back_to(op), .outputs = {root}});
      event.inputs.push_back(root);
    }
    for (c10::TensorImpl* leaf : requested) {
      event.outputs.push_back(identify(session, leaf));
      if (Identities::Entry& entry = session.table<Identities>().entry(leaf); entry.declared)
        watch_for_update(session, leaf, entry);
      if (session.settings().counts_updates) session.table<Writes>().await_update(leaf);
    }
    if (!thread.nodes.empty()) {
      const auto& node = *static_cast<const compat::Node*>(thread.nodes.back().node);
      event.value = session.back_to(session.table<NodeOrigins>().op_of(node));
    }
    call_ = session.emit(event);
    roots_ = event.inputs;
    session_ = session.serial();
    if (in_backward()) return;
    session.table<BackwardState>().calls.emplace_back(thread.lane, event.stack);
    waiting_backward = stack_of_served_backward;
    if (ledger::is_auditing()) ledger::begin_backward(session, event.stack);
    if (accumulates()) session.table<OldGraphs>().begin_backward();
  });
  if (call_ == 0 || in_backward()) return;
  leaves_before_ = leaves_reached;
  if (accumulates() && requested.empty()) root_tensors_.assign(roots.begin(), roots.end());
  if (!values::are_checked()) return;
  if (ledger::is_auditing()) ledger::note_losses(roots);
  if (accumulates()) {
    metrics::begin_backward(roots);
    snapshots::begin_backward(roots_);
  }
  values::begin_backward(roots, call_);
}

void BackwardCall::returned_without_graph(Tensors gradients) {
  with_session([&](Session& session) {
    if (session.serial() != session_ || is_nested() || Light::skips_ops()) return;
    Event event{
        .kind = Kind::Op, .stack = current_stack(session), .name = session.intern("autograd.grad"), .inputs = roots_};
    event.other = session.back_to(values::op_that_spoiled(session, call_));
    for (const c10::TensorImpl* gradient : gradients)
      event.outputs.push_back(session.table<Identities>().create(gradient));
    session.emit(event);
  });
}

BackwardCall::~BackwardCall() {
  if (!failure_ && recording() && leaves_reached == leaves_before_) record_compiled_arrivals(root_tensors_);
  if (session_ != 0 && !is_nested() && values::are_checked()) {
    metrics::look_for_surge(call_);
    if (accumulates()) metrics::await_fetch();
    values::end_backward(failure_.has_value());
  }
  with_session([&](Session& session) {
    if (session.serial() != session_) return;
    auto& state = session.table<BackwardState>();
    ThreadState& thread = this_thread(session);
    Event event{.kind = Kind::BackwardEnd, .flags = flags_, .other = thread.lane};
    if (failure_) {
      event.flags |= flag::kFailed;
      event.name = session.intern_error(*failure_);
      // Anomaly mode raises between two nodes.
      event.value = session.back_to(state.failed_op != 0 ? state.failed_op : values::op_that_spoiled(session, call_));
      event.inputs = state.behind_failure;
    }
    const bool is_last = !is_nested() && state.calls.size() <= 1;
    if (is_last && accumulates()) {
      session.table<Rounds>().note_backward();
      ledger::end_backward(session);
      snapshots::end_backward(session);
    }
    if (is_last && session.settings().light_after != 0 && accumulates() &&
        session.table<Light>().end_backward(session.settings(), session.table<Rounds>(),
                                            session.table<Audits>().wants_ops() || snapshots::wants_ops(session)))
      session.table<NodeOrigins>().forget_all();
    if (Light::skips_ops()) event.flags |= flag::kLight;
    session.emit(event);
    if (is_nested()) return;
    std::erase_if(state.calls, [&](const auto& call) { return call.first == thread.lane; });
    if (state.calls.empty()) waiting_backward = nullptr;
    if (accumulates()) session.table<OldGraphs>().end_backward(session);
    if (Replicas::exist) session.table<Replicas>().end_backward();
    if (thread.lane != 0) state.busy_lanes[std::exchange(thread.lane, 0)] = false;
    state.failed_op = 0;
    state.behind_failure.clear();
    session.table<Identities>().next_period();
    session.table<Writes>().end_backward();
    session.table<NodeOrigins>().end_backward(session.writer().next_ordinal());
  });
  if (session_ != 0 && !is_nested()) unregister_callback();
}

Progress take_progress(Session& session) {
  return {std::exchange(session.table<BackwardState>().saw_clearing, false), session.table<Writes>().take_update()};
}

void record_stand_in(Session& session, c10::TensorImpl* tensor, trace::StandInRole role,
                     std::span<const trace::TensorId> parameters) {
  const compat::Node* node = compat::node_of(tensor);
  if (std::exchange(session.table<Identities>().entry(tensor).announced_as_stand_in, true)) return;
  session.table<Identities>().entry(tensor).is_gathered = role == trace::StandInRole::Gathered;
  Event event{.kind = Kind::StandIn, .value = static_cast<uint64_t>(role)};
  const bool is_view = node != nullptr || (role == trace::StandInRole::Gathered && compat::is_view(tensor));
  event.inputs = {is_view ? identify(session, tensor) : identify_lasting(session, tensor)};
  for (const trace::TensorId parameter : parameters) event.outputs.push_back({parameter, Operand::kLasting});
  session.emit(event);
  if (node == nullptr || parameters.size() != 1) return;
  auto& views = session.table<BackwardState>().flat_views;
  if (views.size() > kMaxFlatViews) views.clear();
  views[node] = {node->sequence_nr(), parameters[0]};
  has_flat_views = true;
}

}  // namespace gradblame::runtime
