#include "analyzer/advice/faults/needless_find_unused.h"

#include "analyzer/advice/settings.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {

Finding describe(const Process& process, const NeedlessFindUnusedFault& fault) {
  const StackId built_at = fault.reducer.built_at;
  return {
      .kind = FindingKind::NeedlessFindUnused,
      .severity = Severity::Note,
      .message = say(process, "find_unused_parameters{on} found nothing in {0}",
                     {counted(process.backward_count, "backward pass")}),
      .context = "It only costs time here: a walk of the graph and one more all-reduce in each step.",
      .cause = {CauseKind::Setting, say(process, "The {wrapper} is built here"), process.site(built_at)},
      .fixes = {"unless a later step can leave a parameter out, set " + find_unused_setting(process, built_at, false)}};
}

}  // namespace gradblame
