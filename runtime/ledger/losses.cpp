// Measures the weight of one token or sample in a loss, as the gradient that passes through the loss's last ops.
#include <ATen/core/Reduction.h>

#include "runtime/ledger/journal.h"
#include "runtime/ledger/ledger.h"
#include "runtime/observers/node_origins.h"

namespace gradblame::runtime::ledger {
namespace {

constexpr size_t kMostLossOps = 4096, kMostNodesOfBackward = 32;

// The ops that made one number with a graph.
struct LossOps {
  struct Op {
    StackId stack;
    trace::StringId name;
    std::optional<bool> takes_mean;  // Of a loss function, by its argument.
  };
  ska::flat_hash_map<Ordinal, Op> by_ordinal;
  size_t nodes_read = 0;
};

struct LossNode {
  const compat::Node* node;
  LossOps::Op op;
  Reading gradient;
};

thread_local std::optional<LossNode> loss_node;

bool is_one_number(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().unsafeGetTensorImpl()->numel_ == 1;
}

bool is_called(const compat::Node& node, std::string_view name) {
  return std::string_view(typeid(node).name()).find(name) != std::string_view::npos;
}

std::optional<bool> takes_mean(const at::RecordFunction& record) {
  const auto& arguments = compat::schema_of(record)->arguments();
  const auto index =
      static_cast<size_t>(std::ranges::find(arguments, "reduction", &c10::Argument::name) - arguments.begin());
  if (index >= record.inputs().size() || !record.inputs()[index].isInt()) return std::nullopt;
  return record.inputs()[index].toInt() == at::Reduction::Mean;
}

}  // namespace

void note_loss_op(const at::RecordFunction& record, const Event& event, Ordinal op) {
  if (op == 0 || record.outputs().size() != 1 || !is_one_number(record.outputs()[0]) || event.outputs.empty() ||
      !event.outputs[0].has(Operand::kRequiresGrad))
    return;
  with_session([&](Session& session) {
    auto& known = session.table<LossOps>().by_ordinal;
    if (known.size() == kMostLossOps) known.clear();
    known[op] = {event.stack, event.name, takes_mean(record)};
  });
}

void note_losses(Tensors losses) {
  with_session([](Session& session) { session.table<LossOps>().nodes_read = 0; });
  if (losses.size() != 1 || losses[0]->numel_ != 1) return;
  Draft draft;
  draft.add({.role = AuditRole::Loss}, {read_digest(dense_numbers_of(losses[0]))});
  draft.commit();
}

void begin_node(const compat::Node& node, compat::Gradients gradients) {
  loss_node.reset();
  if (gradients.size() != 1 || gradients[0] == nullptr || gradients[0]->numel_ != 1 || !compat::is_builtin(node))
    return;
  with_session([&](Session& session) {
    auto& ops = session.table<LossOps>();
    const auto op = ops.by_ordinal.find(session.table<NodeOrigins>().op_of(node));
    if (op != ops.by_ordinal.end() && ops.nodes_read++ < kMostNodesOfBackward) loss_node = {&node, op->second, {}};
  });
  if (loss_node) loss_node->gradient = read_magnitude(dense_numbers_of(gradients[0]));
}

void note_results(const torch::autograd::edge_list& edges, const torch::autograd::variable_list& gradients) {
  const std::optional<LossNode> ended = std::exchange(loss_node, std::nullopt);
  const auto result = std::ranges::find_if(gradients, &at::Tensor::defined);
  if (!ended || &ended->node->next_edges() != &edges || result == gradients.end()) return;
  const c10::TensorImpl* numbers = dense_numbers_of(result->unsafeGetTensorImpl());
  if (numbers == nullptr) return;
  const bool picks_targets = is_called(*ended->node, "NllLoss"), averages = is_called(*ended->node, "MeanBackward"),
             sums = is_called(*ended->node, "SumBackward");
  const bool is_mean = averages || (!sums && ended->op.takes_mean.value_or(false));
  AuditEntry entry{.role = AuditRole::Reduction,
                   .flags = is_mean ? audit_flag::kMean : uint8_t{0},
                   .stack = ended->op.stack,
                   .name = ended->op.name};
  Draft draft;
  if (picks_targets || averages || sums) {  // These hand each element's weight on as it is.
    draft.add(entry, {ended->gradient, read_magnitude(numbers)});
  } else if (numbers->numel_ == 1) {
    draft.add({.role = AuditRole::Factor, .stack = entry.stack, .name = entry.name},
              {ended->gradient, read_magnitude(numbers)});
  } else if (ended->op.takes_mean) {
    entry.part = is_mean ? numbers->numel_ : 1;
    draft.add(entry, {ended->gradient, ended->gradient});
  }
  draft.commit();
}

}  // namespace gradblame::runtime::ledger
