// Autograd refused an in-place op in forward: on a leaf, or on a view that it protects.
#include "analyzer/advice/faults/refused_write.h"

#include "analyzer/causes/inplace_layer.h"
#include "analyzer/lore/errors.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

RefusedWriteFault::Target written_leaf(const Process& process, TensorId tensor) {
  constexpr int kMostViewsFollowed = 8;
  std::optional<Switch> made_leaf;
  for (int views = 0; views < kMostViewsFollowed && process.meaning(tensor) == nullptr; ++views) {
    made_leaf = last_switch_of(process, tensor, process.last_failed_op);
    const Making making = made_leaf ? Making{} : making_of(process, tensor, process.last_failed_op);
    // A factory that is given requires_grad=True switches it on after its op.
    if (making.ordinal != 0 && !making.is_view() && !making.op.outputs[0].has(Operand::kRequiresGrad))
      made_leaf = {making.ordinal, making.op.stack, true};
    if (!making.is_view()) break;
    tensor = making.op.inputs[0].id;
  }
  if (const Meaning* meaning = process.meaning(tensor); meaning != nullptr && !meaning->parameters.empty())
    return RefusedWriteFault::OnParameter{meaning->parameters[0]};
  const bool has_line = made_leaf && process.code.location(made_leaf->stack) != 0;
  const Event made = making_of(process, tensor, process.last_failed_op).op;
  const bool is_blank = made.inputs.empty() || ops::ignores_values(process.trace.text(made.name), true);
  return RefusedWriteFault::OnLeaf{has_line ? made_leaf->stack : 0, process.loose_leaves.contains(tensor), is_blank};
}

RefusedWriteFault::Target protected_view(const Process& process, TensorId tensor, StackId write) {
  using enum RefusedWriteFault::OnView::Source;
  const Making making = making_of(process, tensor, process.last_failed_op);
  const auto source = process.code.has_frame(making.op.stack, FrameRole::BackwardHook) ? BackwardHook
                      : making.op.has(flag::kInFunction)                               ? Function
                      : making.op.has(flag::kGradOff)                                  ? GradModeOff
                      : making.op.outputs.size() > 1                                   ? SeveralViews
                                                                                       : Unknown;
  return RefusedWriteFault::OnView{making, source, inplace_layer(process.code, write)};
}

}  // namespace

template <>
RuleResult check<FindingKind::RefusedWrite>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    const Failure* failure = process->fatal_failure();
    if (failure == nullptr) continue;
    const bool is_leaf = tells_of(failure->message, TorchError::WrittenLeaf);
    if (!is_leaf && !tells_of(failure->message, TorchError::ProtectedView)) continue;
    const Event op = process->event_at(process->last_failed_op);
    const auto written =
        std::ranges::find_if(op.inputs, [](const Operand& each) { return each.has(Operand::kWritten); });
    const bool writes = written != op.inputs.end();
    const TensorId tensor = writes ? written->id : op.inputs.empty() ? 0 : op.inputs[0].id;
    const StackId stack = writes ? op.stack : failure->stack;
    const RefusedWriteFault fault{process->last_failed_op, stack, writes,
                                  is_leaf ? written_leaf(*process, tensor) : protected_view(*process, tensor, stack)};
    result.add(*process, describe(*process, fault), {.stop_by_step = kAnyStep});
  }
  return result;
}

}  // namespace gradblame
