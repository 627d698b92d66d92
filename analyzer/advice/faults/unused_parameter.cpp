#include "analyzer/advice/faults/unused_parameter.h"

#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/advice/lost_gradients.h"
#include "analyzer/advice/settings.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

std::string what_reducer_did(const Process& process, const Failure* failure) {
  if (failure != nullptr && tells_of(failure->message, TorchError::ReductionUnfinished)) {
    return say(process,
               "{Ddp} waits for every parameter in every backward, so it failed when it was next used, at {0}.",
               {process.site(failure->stack).brief()});
  }
  return say(process,
             "{Ddp} waits for every parameter in every backward, so their bucket was not averaged, and its next "
             "{forward} fails.");
}

void tell_of_optimizer(const Process& process, const UnusedParameter& fault, Finding& finding) {
  finding.severity = Severity::Warning;
  finding.step = fault.from_step;
  advise_optimizer(process, fault.lost, finding);
  if (fault.was_searched_in_part && finding.cause.kind == CauseKind::NeverCalled)
    finding.cause.label += ", as far as the run was searched";
  if (fault.from_step == 0) return;
  // Freezing is no answer where nothing else learns.
  finding.fixes = mends(process, fault.lost);
  if (finding.fixes.empty())
    finding.fixes = {
        fmt::format("see what changes in step {}; if training is meant to end there, leave the loop", fault.from_step)};
}

}  // namespace

Finding describe(const Job& job, const Process& process, const UnusedParameter& fault) {
  using enum UnusedParameter::Waiter;
  Finding finding = finding_from(job, process, fault.backward, FindingKind::UnusedParameter, fault.lost);
  const Backward& backward = process.backwards[fault.backward];
  const std::string steps = counted(process.step_count, "step");
  switch (fault.waiter) {
    case Reducer:
      finding.message = fmt::format("got no gradient from the backward at {}", process.site(backward.stack).brief());
      finding.context = what_reducer_did(process, fault.failure);
      finding.blocks_ranks = std::ranges::any_of(job.processes, [](const auto& other) {
        return !other->backwards.empty() && other->backwards.back().end == 0;
      });
      advise_reducer(job, process, *fault.reduction, fault.lost, finding);
      break;
    case StaticGraph:
      finding.message =
          say(process, "got no gradient in the first step, but did later, and {ddp} was promised a static graph");
      finding.context = say(process, "{Ddp} failed in step {0}, in the backward at {1}.",
                            {std::to_string(fault.changed_in->step), process.site(fault.changed_in->stack).brief()});
      advise_reducer(job, process, *fault.reduction, fault.lost, finding);
      break;
    case FlatParameter:
      finding.message = fmt::format("got None from the backward at {}", process.site(backward.stack).brief());
      finding.context = fmt::format("FSDP then failed with \"{}\".", first_sentence(backward.error));
      finding.fixes = mends(process, fault.lost);
      break;
    case Optimizer:
      finding.message = fault.from_step == 0 ? "got no gradient in " + steps
                                             : fmt::format("got no gradient from step {} on", fault.from_step);
      finding.context =
          fault.from_step != 0 ? "The optimizer goes on stepping, nothing is raised, and nothing learns any more."
          : process.has_engine ? "The engine steps on zeros in its place, and nothing is raised."
                               : "The optimizer skips a parameter that has no gradient, and nothing is raised.";
      tell_of_optimizer(process, fault, finding);
      break;
    case ZerosOfRegion:
    case ZerosOfStage:
      finding.message = "got only zeros for a gradient in " + steps;
      finding.context =
          fault.waiter == ZerosOfRegion
              ? "Compiled code fills in zeros where eager code would give None, and nothing is raised."
              : fmt::format("Their stage's results go to rank {}, which sends back zeros.", fault.culprit->rank);
      finding.cause.ranks = {fault.culprit->rank};
      tell_of_optimizer(process, fault, finding);
      break;
  }
  return finding;
}

Finding describe(const Job& job, const Process& process, const IdleParameter& fault) {
  Finding finding = finding_from(job, process, fault.backward, FindingKind::IdleParameter, fault.lost);
  finding.severity = Severity::Note;
  finding.step = fault.first_step;
  finding.message = fault.has_stopped ? fmt::format("got no gradient from step {} on", fault.first_step)
                                      : "got no gradient in some steps";
  finding.remarks = fault.lost.remarks;
  if (searches_for_unused(process))
    finding.remarks.emplace_back(say(process, "This is why find_unused_parameters{on} is needed here."));
  for (const std::string& fix : mends(process, fault.lost)) finding.fixes.push_back("if this is not intended, " + fix);
  return finding;
}

}  // namespace gradblame
