#include "analyzer/advice/faults/gradient_handling.h"

#include <fmt/core.h>

namespace gradblame {

Finding describe(const Process& process, const NeverCleared& fault) {
  const Site backward = process.site(process.backwards[fault.backward].stack);
  const bool others_are_cleared = fault.parameters.size() < process.list(fault.step->with_gradient).size();
  return {
      .kind = FindingKind::GradientHandling,
      .severity = Severity::Warning,
      .message = "kept the gradients of earlier steps, which were then applied again",
      .context = "Nothing is raised, but each step applies the sum of all gradients since they were last cleared.",
      .parameters = process.names(fault.parameters),
      .step = fault.step->step,
      .cause = {CauseKind::NeverCleared,
                fault.begins_late ? "Nothing clears them after this step any more"
                                  : "Nothing clears them after this step",
                process.site(fault.previous->stack)},
      .story = {{Role::Backward, "so this adds to them", backward}},
      .fixes = {fault.begins_late ? fmt::format("see why, from step {} on, zero_grad() is not reached or misses them",
                                                fault.step->step)
                : others_are_cleared
                    ? "the loop's zero_grad() misses these: call that of the optimizer which steps them"
                    : fmt::format("call the optimizer's zero_grad() after each step, or before the backward at {}",
                                  backward.brief())},
      .focus = {.backward = process.with_ops_like(fault.backward)},
      .begins_late = fault.begins_late};
}

Finding describe(const Process& process, const LeakedGradient& fault) {
  return {.kind = FindingKind::GradientHandling,
          .severity = Severity::Warning,
          .message = "also learned from a loss that is meant for another optimizer",
          .context = "Nothing is raised.",
          .parameters = process.names(fault.parameters),
          .cause = {CauseKind::LeakedGradient, "This backward passes through them, and leaves gradients behind",
                    process.site(fault.foreign->stack)},
          .story = {{Role::Optimizer, "Nothing clears those before this step", process.site(fault.step->stack)}},
          .fixes = {fmt::format("call their optimizer's zero_grad() just before their own backward, at {}",
                                process.site(fault.own->stack).brief()),
                    process.code.has_file(fault.foreign->stack, FrameRole::Lightning)
                        ? "or put toggle_optimizer and untoggle_optimizer around the other network's turn"
                        : "or freeze them during the other network's turn"},
          .focus = {.backward = static_cast<size_t>(fault.foreign - process.backwards.data())}};
}

}  // namespace gradblame
