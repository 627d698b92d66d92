#include "analyzer/advice/faults/unapplied.h"

#include <fmt/core.h>

#include "analyzer/advice/remedies.h"
#include "analyzer/causes/members.h"
#include "analyzer/model/terms.h"
#include "analyzer/model/variables.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr const char* kBuildFromTrainedModel =
    "build the optimizer from the model that is trained, after that is built or copied";

struct UnappliedWords {
  const Process& process;
  ParameterId id;
  const Optimizer& optimizer;

  Finding blame_optimizer(CauseKind kind, std::string label, std::vector<std::string> fixes) const {
    return unapplied_warning(process, id, {kind, std::move(label), process.site(optimizer.built_at)}, std::move(fixes));
  }

  // `label` and `stack` are one more place in the story.
  Finding not_given(std::vector<std::string> fixes, std::string label = {}, StackId stack = 0) const {
    Finding finding =
        blame_optimizer(CauseKind::NotInOptimizer,
                        fmt::format("This {} is not given them, nor is any other", optimizer.type), std::move(fixes));
    if (stack != 0) finding.story = {{Role::Made, std::move(label), process.site(stack)}};
    return finding;
  }

  Finding blame_creation(StackId made, std::string label, std::string fix) const {
    Finding finding = not_given({std::move(fix)});
    if (process.code.location(made) == 0) return finding;
    finding.story = {
        {Role::Optimizer, fmt::format("so this {} is not given them", optimizer.type), finding.cause.site}};
    finding.cause = {CauseKind::NotInOptimizer, std::move(label), process.site(made)};
    return finding;
  }

  std::string registering(StackId made) const {
    if (process.code.native() != nullptr) {
      const std::string member = assigned_variable(process.code, made);
      return fmt::format("register it: {0} = register_module(\"{0}\", ...)", member.empty() ? "layer" : member);
    }
    return process.parameters[id].module != 0
               ? "keep layers in an nn.ModuleList or nn.ModuleDict: parameters() does not look into lists and dicts"
               : "assign the nn.Parameter itself to the module, after any .to() or arithmetic, or use an "
                 "nn.ParameterList";
  }

  Finding operator()(const UnappliedGradients::LeftOut& left_out) const {
    const char* unregistered =
        "They are created here and never registered, so the model's parameters() does not list them";
    const std::string freeze = say(
        process,
        "if they are not meant to learn, freeze them with {freeze}, which also saves their gradients' time and memory");
    using enum UnappliedGradients::LeftOut::Reason;
    switch (left_out.reason) {
      case HoldsStandIns:
        return blame_optimizer(
            CauseKind::ParameterReplaced, "This optimizer is given tensors that are not the shards which FSDP trains",
            {"build the optimizer after the model is sharded and after any load_state_dict(assign=True), but before "
             "any forward; after a forward, call reshard() first"});
      case SwappedUnseen:
        return blame_optimizer(CauseKind::ParameterReplaced,
                               "This optimizer holds a Parameter that the model has since swapped for another",
                               {"build the optimizer after the model has been moved or converted"});
      case MadeInForward:
        return blame_creation(
            left_out.at,
            "They are created here, during a forward, long after the optimizer took the model's parameters",
            python_or_cpp(process,
                          "create them in __init__, or run one forward before the optimizer is built if they are kept "
                          "on the module",
                          "create them once, in the constructor, and register them there"));
      case MadeForEachStep:
        return blame_creation(left_out.at, "They are created anew here for each backward, and dropped after it",
                              "create them once, before the optimizer, and give them to it");
      case OptimizerCopied:
        return blame_optimizer(
            CauseKind::NotInOptimizer,
            fmt::format("This {} is loaded or copied apart from the model, and so gets parameters of its own",
                        optimizer.type),
            {"save or copy the model and the optimizer together, in one call",
             "or build a new optimizer for the model, and give it the old one's state_dict()"});
      case HoldsOtherModel:
        return not_given({kBuildFromTrainedModel},
                         "It holds another model's parameters, which get no gradient. Those are created here",
                         left_out.at);
      case CopiedLater:
        return not_given({"build the optimizer after the copy is made, and from the copy's parameters"},
                         "They are a copy, which is made here, after the optimizer was built", left_out.at);
      case Unregistered:
        return blame_creation(left_out.at, unregistered, registering(left_out.at));
      case ResultKept:
        return blame_creation(
            left_out.at, unregistered,
            "put nn.Parameter around the whole expression: what .to() or arithmetic makes of one is a plain tensor");
      case Thawed:
        return not_given(
            {"give the optimizer the frozen parameters too, or call its add_param_group when they are thawed", freeze},
            "They are made trainable here", left_out.at);
      case MadeLater:
        return not_given(
            {"give them to the optimizer too: build it after they exist, or call its add_param_group", freeze},
            "They are created here", left_out.at);
      case NotGiven:
        return not_given({"add them to the optimizer's parameters", freeze});
    }
    return {};
  }

  Finding operator()(const UnappliedGradients::Replaced& replaced) const {
    std::vector<std::string> fixes;
    if (!replaced.is_in_forward) fixes = {"build the optimizer after this line"};
    if (replaced.is_assigned_by_loading) {
      fixes.emplace_back("or drop assign=True, so that the values are copied into the old parameters");
    } else if (replaced.fits_old) {
      fixes.push_back(
          say(process, "{0}keep the old Parameter and copy into it: {copy_into_old}", {fixes.empty() ? "" : "or "}));
    }
    if (fixes.empty())
      fixes = {python_or_cpp(process, "build this layer once, in __init__, before the optimizer",
                             "build this layer once, in the constructor")};
    Finding finding = unapplied_warning(
        process, id, {CauseKind::ParameterReplaced, "The model gets a new Parameter here", process.site(replaced.at)},
        std::move(fixes));
    finding.story = {{Role::Optimizer, "but the optimizer was built before, and holds the old one",
                      process.site(optimizer.built_at)}};
    return finding;
  }

  Finding operator()(const UnappliedGradients::Lookalike& lookalike) const {
    Finding finding = lookalike.reassigned_at != 0 ? reassigned(lookalike.reassigned_at) : held_instead(lookalike);
    finding.accounts_for = process.names(lookalike.without_gradients);
    return finding;
  }

  Finding operator()(const UnappliedGradients::Twin& twin) const {
    const std::string own = process.module_label(twin.own), trained = process.module_label(twin.trained);
    Finding finding = not_given(
        {say(process,
             "if it is a target network or a teacher, run it under {no_grad}; and if it is to follow the other, write "
             "its weights, which nothing did"),
         "if it is meant to learn by itself, add its parameters to the optimizer's"});
    finding.remarks = {own == trained ? fmt::format("It holds another `{}` of the same build.", own)
                                      : fmt::format("`{}` is built like `{}`, which it does hold.", own, trained)};
    return finding;
  }

  Finding reassigned(StackId stack) const {
    const std::string member = assigned_variable(process.code, stack);
    return unapplied_warning(process, id, blame_member_assignment(member, process.site(stack)),
                             {fix_for(process, {.remedy = Remedy::ReplaceModule, .function = member})});
  }

  Finding held_instead(const UnappliedGradients::Lookalike& lookalike) const {
    const Module& held = process.module(lookalike.held);
    const std::string own = process.module_label(lookalike.trained), name = process.module_label(lookalike.held);
    return not_given(
        {own == name || own == process.module(lookalike.trained).type
             ? kBuildFromTrainedModel
             : fmt::format("give this optimizer the parameters of `{}` in place of those of `{}`", own, name)},
        fmt::format("It holds {}`{}`, which {}. That is built here", name == held.type ? "another " : "", name,
                    lookalike.without_gradients.empty() ? "another optimizer holds too" : "gets no gradient"),
        held.built_at);
  }
};

}  // namespace

Finding describe(const Process& process, const UnappliedGradients& fault) {
  return std::visit(UnappliedWords{process, fault.id, *fault.optimizer}, fault.reason);
}

Finding unapplied_warning(const Process& process, ParameterId id, Cause cause, std::vector<std::string> fixes) {
  // A line may make a new one in every step, and the fault began with its first.
  uint32_t first = process.parameters[id].first_gradient;
  for (const Parameter& each : process.parameters) {
    if (each.declared_at != 0 && each.declared_at == process.parameters[id].declared_at &&
        each.history.applied.yes == 0)
      first = std::min(first, each.first_gradient);
  }
  const uint64_t first_step = process.backwards[first].step;
  return {.kind = FindingKind::OptimizerMismatch,
          .severity = Severity::Warning,
          .message = fmt::format("got gradients in {} that nothing applied",
                                 counted(process.parameters[id].gradients, "backward pass")),
          .context = "Nothing is raised; they keep their first values.",
          .parameters = {process.parameters[id].name},
          .step = first_step > 1 && process.step_count > 0 ? first_step : 0,
          .cause = std::move(cause),
          .fixes = std::move(fixes),
          .focus = {.backward = process.with_ops_like(process.parameters[id].first_gradient)}};
}

}  // namespace gradblame
