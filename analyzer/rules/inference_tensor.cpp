// A tensor that was made under inference mode reached an op that autograd tracks.
#include "analyzer/advice/faults/inference_tensor.h"

#include "analyzer/causes/cuts.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// A view of such a tensor is one too, wherever it is taken.
Making making_without_grad(const Process& process, TensorId tensor, Ordinal before) {
  constexpr int kMostViews = 8;
  Making found = making_of(process, tensor, before);
  for (int views = 0; views < kMostViews && found.is_view(); ++views) {
    const Making base = making_of(process, found.op.inputs[0].id, found.ordinal);
    if (found.op.has(flag::kGradOff) && !base.op.has(flag::kGradOff)) break;
    found = base;
  }
  return found.op.has(flag::kGradOff) ? found : Making{};
}

}  // namespace

template <>
RuleResult check<FindingKind::InferenceTensor>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    const Failure* failure = process->fatal_failure();
    if (failure == nullptr || !tells_of(failure->message, TorchError::InferenceTensor)) continue;
    const Event refused = process->event_at(process->last_failed_op);
    const auto operand =
        std::ranges::find_if(refused.inputs, [](const Operand& each) { return each.has(Operand::kInference); });
    const Making making = operand != refused.inputs.end()
                              ? making_without_grad(*process, operand->id, process->last_failed_op)
                              : Making{};
    const InferenceTensorFault fault{failure->stack, making,
                                     site_of_switch(*process, making.op.stack, static_cast<StackId>(making.op.value))};
    result.add(*process, describe(*process, fault));
  }
  return result;
}

}  // namespace gradblame
