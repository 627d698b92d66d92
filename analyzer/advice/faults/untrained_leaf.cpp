#include "analyzer/advice/faults/untrained_leaf.h"

#include <fmt/core.h>

#include "analyzer/model/names.h"
#include "analyzer/model/terms.h"
#include "analyzer/model/variables.h"
#include "analyzer/text/wording.h"

namespace gradblame {

Finding describe(const Process& process, const UntrainedLeaf& fault) {
  const bool is_cpp = process.code.native() != nullptr;
  const bool may_be_loaded = is_cpp && !fault.is_member && !fault.kept_op && !fault.is_alone;
  const std::string variable = assigned_variable(process.code, fault.made_at);
  const Site made = process.site(fault.made_at);
  Finding finding{.kind = FindingKind::OptimizerMismatch,
                  .severity = Severity::Warning,
                  .message = fmt::format("{} got gradients in {} that nothing applied",
                                         variable.empty() || may_be_loaded ? "a weight" : variable,
                                         counted(fault.leaf.gradients, "backward pass")),
                  .context = "Nothing is raised; it keeps its first values.",
                  .parameters = {loose_name(process, fault.made_at)},
                  .cause = {CauseKind::NotInOptimizer, "", made},
                  .focus = {.backward = fault.leaf.first_gradient}};
  if (fault.kept_op) {
    finding.cause.label = fmt::format(
        "The program keeps the result of `{}`, which is no leaf. The gradients go to the tensor that it was computed "
        "from",
        *fault.kept_op);
    finding.fixes = {fault.is_member ? python_or_cpp(process, "put nn.Parameter around the whole expression",
                                                     "give the finished tensor to register_parameter")
                                     : "call requires_grad_() last, on the finished tensor"};
  } else if (fault.is_member) {
    finding.cause.label = "It is created here and never registered, so parameters() does not list it";
    finding.fixes = {is_cpp ? fmt::format("register it: {0} = register_parameter(\"{0}\", ...)",
                                          variable.empty() ? "weight" : variable)
                            : "make it an nn.Parameter"};
  } else {
    const Optimizer& optimizer = process.optimizers.at(process.steps[0].optimizer);
    finding.cause.label = fmt::format("This {} is not given it, nor is any other", optimizer.type);
    finding.cause.site = process.site(optimizer.built_at);
    finding.story = {{Role::Made, "It is created here", made}};
    finding.fixes = {"add it to the optimizer's parameters"};
  }
  finding.fixes.emplace_back("if it is not meant to learn, do not let it require grad");
  return finding;
}

}  // namespace gradblame
