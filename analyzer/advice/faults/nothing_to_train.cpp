#include "analyzer/advice/faults/nothing_to_train.h"

#include <fmt/core.h>

namespace gradblame {

Finding describe(const Process& process, const NothingToTrainFault& fault) {
  const Wrap& wrap = fault.wrap;
  const Site wrapped = process.site(wrap.stack);
  Finding finding{
      .kind = FindingKind::NothingToTrain,
      .message = fmt::format("DDP was given {}, which has no trainable parameter", process.module_label(wrap.module)),
      .context = fmt::format("DDP refused it at {}.", wrapped.brief()),
      .parameters = process.names(wrap.frozen),
      .cause = {CauseKind::RequiresGradOff, "It has no parameters at all", wrapped},
      .fixes = {"if this module is not meant to learn, use it without a wrapper: there is nothing to average"}};
  if (wrap.frozen.empty()) return finding;
  finding.cause = {CauseKind::RequiresGradOff, "Its last trainable parameter is frozen here",
                   process.site(fault.frozen_at)};
  finding.story = {{Role::Failed, "and it is wrapped here", wrapped}};
  finding.fixes.emplace_back("if it is, leave the parameters that should learn trainable before it is wrapped");
  return finding;
}

}  // namespace gradblame
