// Sees each node of a backward begin and end. A callback makes torch copy the node's name and inputs, so torch's own
// nodes are seen where the engine calls them instead.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/input_buffer.h>

#include "runtime/ledger/ledger.h"
#include "runtime/observers/light.h"
#include "runtime/observers/observers.h"
#include "runtime/snapshots/snapshots.h"
#include "runtime/values/values.h"

namespace gradblame::runtime {
namespace {

using torch::autograd::GraphTask;
using GradientList = c10::SmallVector<const c10::TensorImpl*, 4>;
using Queue = std::shared_ptr<torch::autograd::ReadyQueue>;
using Complaint = std::function<std::string(const std::string&)>;

void (*torch_evaluate_function)(void*, std::shared_ptr<GraphTask>&, compat::Node*, torch::autograd::InputBuffer&,
                                const Queue&) = nullptr;
void (*torch_validate_outputs)(const torch::autograd::edge_list&, torch::autograd::variable_list&,
                               const Complaint&) = nullptr;

struct NodeContext : at::ObserverContext {
  int exceptions = std::uncaught_exceptions();
};

const c10::TensorImpl* gradient_in(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.unsafeGetTensorImpl() : nullptr;
}

// The engine runs it at once, on these very inputs. With `inputs=`, it may only capture them.
bool runs_as_given(const GraphTask& task, const compat::Node& node) {
  const c10::TensorImpl* leaf = compat::leaf_of(node);
  return task.exec_info_.empty() && (leaf != nullptr || compat::is_builtin(node)) &&
         !compat::has_pre_hooks(node, leaf) && torch_validate_outputs != nullptr;
}

void evaluate_function(void* engine, std::shared_ptr<GraphTask>& task, compat::Node* node,
                       torch::autograd::InputBuffer& inputs, const Queue& queue) {
  ThreadState& thread = this_thread();
  // The node ends in validate_outputs(), unless it throws.
  const auto ended = c10::make_scope_exit([&, was_muted = thread.muted, declined = thread.declines_node] {
    end_node(thread, &node->next_edges(), true);
    thread.muted = was_muted;
    thread.declines_node = declined;
  });
  thread.declines_node = !recording() || (Light::skips_ops() && !is_node_wanted_when_light(node));
  if (!thread.declines_node && runs_as_given(*task, *node) && !compat::is_tracing() && at::isRecordFunctionEnabled()) {
    thread.declines_node = true;
    GradientList gradients;
    for (const at::Tensor& each : inputs.buffer) gradients.push_back(gradient_in(each));
    begin_node(thread, *node, gradients, &node->next_edges());
  }
  torch_evaluate_function(engine, task, node, inputs, queue);
}

// Without hooks, all that follows a node is the engine's summing of its results. Only an audit follows that.
void end_evaluated_node(ThreadState& thread) {
  const auto& node = *static_cast<const compat::Node*>(thread.nodes.back().node);
  const bool stays_muted = thread.muted && node.post_hooks_.empty() && !ledger::is_auditing();
  end_node(thread, &node.next_edges(), false);
  thread.muted = thread.muted || stays_muted;
}

// The engine calls this with each node's results, which no callback is given. It also casts them.
void validate_outputs(const torch::autograd::edge_list& edges, torch::autograd::variable_list& gradients,
                      const Complaint& complaint) {
  ThreadState& thread = this_thread();
  if (!thread.nodes.empty() && thread.nodes.back().observer == &edges) end_evaluated_node(thread);
  try {
    torch_validate_outputs(edges, gradients, complaint);
  } catch (...) {
    const compat::Node* node = torch::autograd::get_current_node().get();
    if (node != nullptr && &node->next_edges() == &edges) record_failed_node(*node);
    throw;
  }
  if (ledger::is_auditing()) ledger::note_results(edges, gradients);
  if (snapshots::are_values_followed()) snapshots::note_derivatives(edges, gradients);
  if (thread.values && recording() && values::may_check_ops()) values::note_results(*thread.values, edges, gradients);
}

}  // namespace

std::unique_ptr<at::ObserverContext> begin_node_record(const at::RecordFunction& record) {
  ThreadState& thread = this_thread();
  const compat::Node* node = torch::autograd::get_current_node().get();
  if (node == nullptr || thread.declines_node || compat::is_tracing()) return nullptr;
  GradientList gradients;
  for (const c10::IValue& each : record.inputs())
    gradients.push_back(each.isTensor() ? gradient_in(each.toTensor()) : nullptr);
  begin_node(thread, *node, gradients, &record);
  return std::make_unique<NodeContext>();
}

void end_node_record(const at::RecordFunction& record, const at::ObserverContext* context) {
  if (context != nullptr)
    end_node(this_thread(), &record, std::uncaught_exceptions() > static_cast<const NodeContext*>(context)->exceptions);
}

std::vector<SymbolPatch> engine_patches() {
  return {redirect("_ZN5torch8autograd16validate_outputsE", validate_outputs, torch_validate_outputs),
          redirect("_ZN5torch8autograd6Engine17evaluate_functionE", evaluate_function, torch_evaluate_function)};
}

}  // namespace gradblame::runtime
