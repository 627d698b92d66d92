#include "analyzer/advice/faults/dead_loss_term.h"

#include <fmt/core.h>

#include "analyzer/advice/lost_gradients.h"

namespace gradblame {

Finding describe(const Process& process, const DeadTerm& fault) {
  Finding finding{.kind = FindingKind::DeadLossTerm,
                  .severity = fault.severity,
                  .step = fault.from_step,
                  .cause = fault.cut.cause,
                  .story = fault.cut.story,
                  .fixes = mends(process, {.cut = fault.cut, .reaches_loss = true}),
                  .focus = {.backward = fault.backward, .cause = fault.blamed_op}};
  if (fault.derivative_at != 0) {
    finding.message = fmt::format("a part of the model adds nothing to the derivative that is taken at {}",
                                  process.site(fault.derivative_at).brief());
    finding.context = "Nothing is raised, but a loss on that derivative does not train this part.";
    finding.story.push_back(
        {Role::Read, "This layer sees the input only across that cut", process.site(fault.read_at)});
    return finding;
  }
  // A framework's call of backward tells no loss from another.
  const StackId backward = process.backwards[fault.backward].stack;
  finding.message = fmt::format("a term of the loss{} trains nothing",
                                process.code.is_users(backward) ? " at " + process.site(backward).brief() : "");
  finding.context =
      "Nothing is raised, as other terms reach the same parameters. It is only a constant to the optimizer.";
  finding.fixes.emplace_back("if the term is only for the log, leave it out of the loss");
  if (fault.added_at == 0) return finding;
  finding.cut_intent = CutIntent::Accident;
  finding.story.push_back({Role::Loss, "The term enters the loss here", process.site(fault.added_at)});
  return finding;
}

}  // namespace gradblame
