// Reads losses, and gradients as they pass from node to node.
#include "runtime/observers/light.h"
#include "runtime/observers/node_origins.h"
#include "runtime/observers/observers.h"
#include "runtime/values/turns.h"
#include "runtime/values/values.h"

namespace gradblame::runtime::values {
namespace {

std::atomic<uint64_t> backwards_begun{0};

// Ops are made of several nodes, and a device's are read only where the gradient enters and leaves the op.
bool is_inner_edge(Ordinal op, const compat::Node& receiver) {
  bool is_inner = false;
  with_session([&](Session& session) { is_inner = session.table<NodeOrigins>().op_of(receiver) == op; });
  return is_inner;
}

void read_results(InProgress& own, const compat::Node& node, const torch::autograd::variable_list& gradients) {
  OpenNode& ended = own.ended_node;
  Readings readings = std::move(ended.inputs);
  const bool has_usual_input = std::ranges::none_of(readings, &Reading::may_be_unusual);
  std::vector<const void*> receivers;
  for (size_t index = 0; index < std::min(gradients.size(), node.next_edges().size()); ++index) {
    const compat::Node* receiver = node.next_edges()[index].function.get();
    if (receiver == nullptr || !gradients[index].defined()) continue;
    if (!ended.is_read) {
      own.unread_edges.emplace_back(&node, receiver);
      continue;
    }
    const c10::TensorImpl* numbers = numbers_of(gradients[index].unsafeGetTensorImpl());
    if (numbers == nullptr) continue;
    if (!compat::is_builtin(node) && compat::leaf_of(*receiver) != nullptr) gets_from_functions = true;
    const bool is_late = is_on_device(numbers);
    if (!is_late) sees_results.store(true, std::memory_order_relaxed);
    if (!is_late && has_usual_input && compat::storage_of(numbers) == ended.memory &&
        numbers->numel_ == ended.numbers && compat::is_builtin(node))
      continue;
    const bool is_inner = is_late && is_selective() && is_inner_edge(ended.op, *receiver);
    if (is_inner) own.inner_nodes.insert(receiver);
    Reading reading = is_inner ? Reading() : read_magnitude(numbers);
    if (!is_late) own.recent.note(numbers, reading.number());
    if (!is_late && !reading.may_be_unusual()) continue;
    if (compat::leaf_of(*receiver) != nullptr)
      own.to_leaves[receiver] = {numbers, compat::version_of(numbers), reading};
    reads_inputs = true;
    if (is_late || reading.is_non_finite()) has_non_finite = true;
    receivers.push_back(receiver);
    readings.push_back(std::move(reading));
  }
  if (receivers.empty()) return;
  with_session([&](Session& session) {
    ReadNode read_node{&node, session.table<NodeOrigins>().op_of(node), compat::is_builtin(node), ended.are_inputs_read,
                       std::move(receivers)};
    session.table<PendingReadings>().when_ready(
        session, std::move(readings),
        [read_node = std::move(read_node), before = std::exchange(own.unread_edges, {})](Session& later,
                                                                                         const Readings& read) {
          later.table<Turns>().pass_on(before);
          later.table<Turns>().note(read_node, read);
        });
  });
  exchange_if_full();
}

}  // namespace

void begin_backward(std::span<c10::TensorImpl* const> losses, Ordinal call) {
  Readings readings;
  for (const c10::TensorImpl* loss : losses) readings.push_back(read_magnitude(numbers_of(loss)));
  ++backwards_begun;
  sees_results = false;
  has_non_finite = reads_inputs = std::ranges::any_of(
      readings, [](const Reading& each) { return each.is_ready() ? each.is_non_finite() : !Light::skips_ops(); });
  const bool is_partly_read = leaves_ops_unread();
  with_session([&](Session& session) {
    session.table<PendingReadings>().when_ready(
        session, std::move(readings), [call, is_partly_read](Session& later, const Readings& read) {
          later.table<Turns>().begin_backward(call, is_partly_read);
          const auto bad = std::ranges::find_if(read, &Reading::is_non_finite);
          if (bad == read.end()) return;
          raise_doubt(later);
          later.emit({.kind = Kind::LossValues, .subject = bad->classes(), .value = later.back_to(call)});
        });
  });
  // Memory peaks now, and a custom backward may write to what its forward saved.
  if (!Light::skips_ops()) exchange();
}

void begin_node(const compat::Node& node, compat::Gradients gradients) {
  InProgress& own = in_progress();
  OpenNode& open = own.nodes.emplace_back(OpenNode{&node});
  // A backward that failed, or wanted only some gradients, leaves nodes behind whose addresses are used again.
  if (const uint64_t now = backwards_begun; std::exchange(own.backward, now) != now) {
    own.to_leaves.clear();
    own.inner_nodes.clear();
    own.unread_edges.clear();
  }
  const bool is_inner = !own.inner_nodes.empty() && own.inner_nodes.erase(&node) > 0;
  if (compat::leaf_of(node) != nullptr) return;
  if (leaves_ops_unread()) {
    with_session([&](Session& session) {
      open.op = session.table<NodeOrigins>().op_of(node);
      open.is_read = !session.table<NodeOrigins>().is_unread(node);
    });
    open.are_inputs_read = !is_inner;
    if (!open.is_read || is_inner) return;
  }
  for (const c10::TensorImpl* tensor : gradients) {
    if (tensor == nullptr) continue;
    if (open.memory == nullptr)
      std::tie(open.memory, open.numbers) = std::pair(compat::storage_of(tensor), tensor->numel_);
    if (!reads_inputs.load(std::memory_order_relaxed)) break;
    if (const c10::TensorImpl* numbers = numbers_of(tensor))
      open.inputs.push_back(read_magnitude(numbers, {.is_needed = compat::is_builtin(node) || !is_selective()}));
  }
}

void end_node() {
  InProgress& own = in_progress();
  if (own.nodes.empty()) return;
  own.ended_node = std::move(own.nodes.back());
  own.nodes.pop_back();
}

void note_results(InProgress& own, const torch::autograd::edge_list& edges,
                  const torch::autograd::variable_list& gradients) {
  const auto* node = static_cast<const compat::Node*>(std::exchange(own.ended_node.node, nullptr));
  if (node != nullptr && &node->next_edges() == &edges) read_results(own, *node, gradients);
}

Ordinal op_that_spoiled(Session& session, Ordinal call) { return session.table<Turns>().last_non_finite(call); }

}  // namespace gradblame::runtime::values
