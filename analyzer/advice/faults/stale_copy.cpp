#include "analyzer/advice/faults/stale_copy.h"

#include <fmt/core.h>

#include "analyzer/model/terms.h"

namespace gradblame {

Finding describe(const Process& process, const StaleCopy& fault) {
  return {.kind = FindingKind::OptimizerMismatch,
          .severity = Severity::Warning,
          .message = "took steps that the model never sees",
          .context = "Nothing is raised, and the forward goes on with the first values.",
          .parameters = {process.parameters[fault.id].name},
          .cause = {CauseKind::ParameterReplaced,
                    fmt::format("`{}` makes a copy here, once, and every step reads that copy", fault.copy.name),
                    process.site(fault.copy.stack)},
          .fixes = {"compute this anew in each forward",
                    python_or_cpp(process, "or apply it to the tensor before that becomes an nn.Parameter",
                                  "or apply it to the tensor before that is given to register_parameter")},
          .focus = {.backward = fault.backward, .cause = fault.copy.ordinal}};
}

}  // namespace gradblame
