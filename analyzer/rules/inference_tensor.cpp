// A tensor that was made under inference mode reached an op that autograd tracks.
#include <fmt/core.h>

#include "analyzer/graph/origins.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"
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

std::string without_inference_mode(const Process& process, const Making& making) {
  const Site entered = process.site(static_cast<StackId>(making.op.value));
  if (entered.location() != nullptr && entered.location()->file.find("lightning") != std::string::npos)
    return "pass inference_mode=False to the Trainer, which then validates under no_grad";
  return say(process, "use {no_grad} in place of inference mode{0}",
             {entered.location() != nullptr ? ", at " + entered.brief() : ""});
}

}  // namespace

template <>
RuleResult check<FindingKind::InferenceTensor>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    const Failure* failure = process->fatal_failure();
    if (failure == nullptr || !tells_of(failure->message, TorchError::InferenceTensor)) continue;
    const Event refused = process->trace.event_at(process->last_failed_op).value_or(Event{});
    const auto operand =
        std::ranges::find_if(refused.inputs, [](const Operand& each) { return each.has(Operand::kInference); });
    const Making making = operand != refused.inputs.end()
                              ? making_without_grad(*process, operand->id, process->last_failed_op)
                              : Making{};
    const Site used = process->site(failure->stack);
    result.add(
        *process,
        {.kind = FindingKind::InferenceTensor,
         .message = fmt::format("a tensor that was made under inference mode is used for training at {}", used.brief()),
         .context = "PyTorch stopped there, because autograd can neither save nor write such a tensor.",
         .step = process->step_count + 1,
         .cause = making.ordinal != 0 ? Cause{CauseKind::InferenceMode, "It is made here, under inference mode",
                                              process->site(making.op.stack)}
                                      : Cause{.label = "The op that made it was not seen"},
         .story = {{Role::Failed, "and training uses it here", used}},
         .fixes = {without_inference_mode(*process, making), "or use a .clone() of it that is made outside that mode"},
         .focus = {.cause = making.ordinal}});
  }
  return result;
}

}  // namespace gradblame
