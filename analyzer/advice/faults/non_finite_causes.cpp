#include "analyzer/advice/faults/non_finite_causes.h"

#include <fmt/core.h>

#include <cmath>

#include "analyzer/advice/reruns.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"

namespace gradblame {
namespace {

constexpr const char* kAgainstDivergence =
    "lower the learning rate, warm it up or clip the gradients; and normalise the inputs and targets";

std::string symptom_message(const NonFiniteFault& fault) {
  using Symptom = NonFiniteFault::Symptom;
  const std::string word = class_word(fault.symptom_classes);
  switch (fault.symptom) {
    case Symptom::Loss:
      return "the loss became " + word;
    case Symptom::Gradients:
      return "a finite loss gave gradients that are " + word;
    case Symptom::ForwardValue:
      return "a value in forward became " + word;
    case Symptom::GradientsBeforeStep:
      return "finite gradients became " + word + " before the step";
    case Symptom::WeightsAfterReplay:
      return "weights became " + word + " in a step whose backward was not seen";
    case Symptom::Weights:
      break;
  }
  return "a step on finite gradients left weights that are not finite";
}

class NonFiniteWording {
 public:
  NonFiniteWording(const Process& process, const NonFiniteFault& fault)
      : process_(process),
        fault_(fault),
        op_(fault.op.name),
        word_(class_word(fault.classes)),
        finding_{.kind = FindingKind::NonFinite,
                 .message = symptom_message(fault),
                 .parameters = process.names(fault.parameters),
                 .step = fault.step,
                 .focus = fault.focus} {
    std::visit([this](const auto& source) { explain(source); }, fault.source);
    tell(Role::Backward, "That derivative is taken here", fault.differentiated_at);
    if (fault.turned_nan && fault.turned_nan->derives == 0)
      tell(Role::Carried, fmt::format("`{}` makes NaN of that Inf", fault.turned_nan->name), fault.turned_nan->stack);
  }

  Finding take() && { return std::move(finding_); }

 private:
  void blame(CauseKind kind, std::string label, std::vector<std::string> fixes, std::optional<StackId> stack = {}) {
    finding_.cause = {kind, std::move(label), process_.site(stack.value_or(fault_.op.stack))};
    finding_.fixes = std::move(fixes);
  }

  void blame_without_line(std::string label) {
    blame(CauseKind::Unknown, std::move(label), {rerun_with_ops(process_)});
    finding_.rerun_option = kCheckOps;
  }

  void blame_compiled(std::string_view pass) {
    blame(CauseKind::Unknown,
          fmt::format("It first shows after the {} of this compiled region, whose values are not read", pass),
          {kRerunEager});
    finding_.rerun_option = kEager;
  }

  void blame_function(CauseKind kind, std::string_view pass) {
    blame(kind, fmt::format("It begins in the {} of `{}`", pass, op_),
          {fmt::format("guard the divisions, roots and logarithms in that {}, and fill all that it allocates", pass)});
  }

  void blame_op(std::string_view predicate, std::string_view fix) {
    blame(CauseKind::ForwardOp, fmt::format("`{}` {}", op_, predicate), {std::string(fix)});
  }

  void tell(Role role, std::string label, StackId stack) {
    Site site = process_.site(stack);
    if (site.location() != nullptr && !site.is_on_line_of(finding_.cause.site))
      finding_.story.push_back({role, std::move(label), std::move(site)});
  }

  std::string name_of_parameter(ParameterId id) const { return process_.spoken(process_.parameters[id].name); }

  void explain(const NonFiniteFault::Unlocated& source) {
    using enum NonFiniteFault::Unlocated::Shows;
    switch (source.shows) {
      case Nowhere:
        return;
      case InLoss:
        return blame_without_line("It is so when it reaches this backward");
      case InBackward:
        return blame_without_line("It happens in this backward");
      case InGradient:
        return blame_without_line(fmt::format("It happens in this backward, and first shows in the gradient of `{}`",
                                              name_of_parameter(fault_.parameters[0])));
      case AtDerivative:
        return blame_without_line(
            fmt::format("It first shows at the derivative of `{}`, after others whose values were not read", op_));
      case AfterUnreadOps:
        return explain_unread_ops(source);
      case AfterCompiledForward:
        return blame_compiled("forward");
      case AfterCompiledBackward:
        return blame_compiled("backward");
      case FromAnotherRank:
        return blame(CauseKind::Unknown, fmt::format("The {} arrives here from another rank", word_),
                     {"record every rank, and report on their traces together"});
      case AfterGraphReplay:
        return blame(CauseKind::Unknown,
                     "It happens in the CUDA graph that is replayed for this step, whose values are not read",
                     {"for the line, run again without CUDA graphs"});
    }
  }

  void explain_unread_ops(const NonFiniteFault::Unlocated& source) {
    const auto named = [&](ModuleId module) { return fmt::format("module `{}`", process_.module_label(module)); };
    const std::string where = source.first == 0 ? ""
                              : source.first == source.last
                                  ? " in " + named(source.first)
                                  : fmt::format(" from {} to {}", named(source.first), named(source.last));
    blame_without_line(fmt::format("It first shows at `{}`, after ops{} whose values were not read", op_, where));
    if (!source.last_finite) return;
    const ValueNode& earlier = *source.last_finite;
    const std::vector<Call> calls = process_.code.calls(earlier.stack);
    const auto in_module = std::ranges::find_if(calls, &Call::module);
    const std::string place =
        in_module != calls.end() && source.first != source.last ? " in " + named(in_module->module) : "";
    finding_.story.push_back({Role::Made, fmt::format("The result of `{}`{} was still finite", earlier.name, place),
                              process_.site(earlier.stack)});
  }

  void explain(const NonFiniteFault::Diverged& source) {
    const Optimizer& optimizer = process_.optimizers.at(source.optimizer);
    blame(CauseKind::OptimizerStep,
          fmt::format("Under this {} the training has diverged: a gradient had grown by a factor of {:.0e} before",
                      optimizer.type, std::ldexp(1.0, static_cast<int>(source.doublings))),
          {kAgainstDivergence}, optimizer.built_at);
    tell(Role::Failed, fmt::format("`{}` then overflows, as its input is beyond 1e12", op_), fault_.op.stack);
  }

  void explain(const NonFiniteFault::WithoutTargets& source) {
    blame_op("has no target: every label is the ignored index",
             "find what masks the labels: a chat template that does not match, truncation or a collator may cover the "
             "whole answer");
    tell(Role::Carried, "Its sum of zero is divided by their count of zero here", source.divided_at);
    finding_.has_no_edit = true;
    if (source.had_targets) {
      finding_.fixes.emplace_back("if a batch may rightly have none, skip it, or clamp the count to at least 1");
    } else {
      finding_.remarks = {"Clamping the count would only hide this: nothing would learn."};
    }
  }

  void explain(const NonFiniteFault::InForward& source) {
    explain_reason(source);
    if (source.masked_at) tell(Role::Made, "The mask is applied here", *source.masked_at);
  }

  void explain_reason(const NonFiniteFault::InForward& source) {
    using enum NonFiniteFault::InForward::Reason;
    switch (source.reason) {
      case Function:
        return blame_function(CauseKind::ForwardOp, "forward");
      case MaskedEntryUsed:
        return blame_op("brings in Inf here, and the loss uses such an entry",
                        "see that no target or label points at a masked entry, and that no sum or mean runs over one");
      case HugeInput:
        blame_op("overflows, as its input is beyond 1e12",
                 "look for huge values in the data, normalise it, and check how the weights are initialised");
        if (fault_.step > 1)
          finding_.fixes.push_back(fmt::format("if the training has diverged, {}", kAgainstDivergence));
        return;
      case LogOfMaskedEntry:
        return blame_op("takes the logarithm of a masked entry's probability, which is zero",
                        "leave the masked entries out before any sum or mean, and use log_softmax for the others");
      case Hazard:
        blame_op(source.hazard->reason, source.hazard->fix);
        if ((fault_.classes & Operand::kHalf) != 0 && !source.masked_at)
          finding_.fixes.emplace_back("compute this in float32: float16 ends at 65504, and rounds 1e-8 to zero");
        return;
      case MaskTurnedNan:
        return blame_op("makes NaN of a mask's Inf", "mask with the type's lowest finite number, or after this op");
      case BadScalar:
        return blame_op("is given a plain number that is Inf or NaN, and zero times Inf is NaN too",
                        "for a mask, use masked_fill or where; else check where that number comes from");
      case HalfOverflow:
        return blame_op("overflows float16, which ends at 65504",
                        "compute this in float32 or bfloat16, or scale the values down first");
      case Unknown:
        return blame_op(fmt::format("makes {} of finite inputs", word_),
                        ops::has(op_, ops::Fills)
                            ? "fill in a finite number, or mask those entries before the next op"
                            : "check the range of its inputs, and any plain number that it is given");
    }
  }

  void explain(const NonFiniteFault::InDerivative& source) {
    using enum NonFiniteFault::InDerivative::Reason;
    switch (source.reason) {
      case Function:
        return blame_function(CauseKind::BackwardOp, "backward");
      case Hazard:
        finding_.remarks = {"That holds also for entries that the loss does not use, since zero times Inf is NaN."};
        return blame(CauseKind::BackwardOp, fmt::format("The derivative of `{}` {}", op_, source.hazard->reason),
                     {std::string(source.hazard->fix)});
      case HalfOverflow:
        return blame(
            CauseKind::BackwardOp, fmt::format("The gradient of `{}` overflows float16", op_),
            {process_.scaler_updates > 0 ? "step through scaler.step(), which drops such steps; or use bfloat16"
                                         : "use bfloat16, or float32 for this part; or scale the loss down"});
      case Second:
        finding_.has_no_edit = true;
        return blame(
            CauseKind::BackwardOp,
            fmt::format("The second derivative of `{}` {}", op_,
                        source.hazard ? source.hazard->reason : "makes it of finite gradients"),
            {std::string(source.hazard ? source.hazard->fix : "keep its input away from where its slope jumps")});
      case Unknown:
        return blame(CauseKind::BackwardOp, fmt::format("The derivative of `{}` makes it of finite gradients", op_),
                     {"keep its input away from where its slope is infinite; if the gradients have been growing, " +
                      std::string(kAgainstDivergence)});
    }
  }

  void explain(const NonFiniteFault::InMaskedEntries& source) {
    blame(
        CauseKind::BackwardOp,
        source.hazard
            ? fmt::format("`{}` {}. The loss leaves those entries out, but backward goes through them", op_,
                          source.hazard->reason)
            : fmt::format("`{}` works on entries that are {}. The loss leaves them out, but backward goes through them",
                          op_, word_),
        {"select or replace those entries before this op, and not after it: `where` and masks give them a gradient "
         "of zero, and zero times NaN or Inf is NaN"});
    if (source.hazard) finding_.fixes.push_back("or " + std::string(source.hazard->fix));
    tell(Role::Made, source.are_computed ? "They come from here" : "They come in here", source.source);
  }

  void explain(const NonFiniteFault::InInput& source) {
    using Reason = NonFiniteFault::InInput::Reason;
    const std::string name = source.parameter != kNone ? name_of_parameter(source.parameter) : "";
    switch (source.reason) {
      case Reason::Data:
        if (source.parameter != kNone) {
          return blame(CauseKind::BadInput,
                       fmt::format("The buffer `{}` holds {}, and `{}` reads it here", name, word_, op_),
                       {"check what is loaded into it, and the batches that it was updated from"});
        }
        return blame(CauseKind::BadInput,
                     fmt::format("The {} comes in with the data: `{}` is the first op to read it", word_, op_),
                     {"drop or fill in such values where the data is prepared: look for missing entries, and for a "
                      "column that is divided by a spread of zero"});
      case Reason::LoadedWeights:
        return blame(CauseKind::BadInput, fmt::format("The values that are loaded into `{}` here hold {}", name, word_),
                     {"load weights that are finite, such as an earlier checkpoint, or replace those entries"});
      case Reason::Parameter:
        blame(CauseKind::BadInput,
              fmt::format("`{}` holds {} that no step put there, and `{}` reads it here", name, word_, op_),
              {"check the weights that are loaded into it; if none are, as after to_empty(), initialise it"});
        return tell(Role::Made, "It is made here", source.made_at);
      case Reason::UninitialisedMemory:
        blame(CauseKind::BadInput, "This memory is not initialised, and is read before all of it is written",
              {"allocate it with zeros, or write every entry first"}, source.made_at);
        break;
      case Reason::UninitialisedParameter:
        blame(CauseKind::BadInput, fmt::format("`{}` is made here of memory that is not initialised", name),
              {say(process_, "initialise it, as with {torch}nn{member}init{member}normal_")}, source.made_at);
        break;
    }
    tell(Role::Read, fmt::format("`{}` finds {} in it", op_, word_), fault_.op.stack);
  }

  void explain(const NonFiniteFault::InStep& source) {
    const Optimizer& optimizer = process_.optimizers.at(source.optimizer);
    if (source.is_half) {
      blame(
          CauseKind::OptimizerStep,
          fmt::format("This {} steps in float16, where small squares and an eps such as 1e-8 are zero", optimizer.type),
          {"keep the weights in float32, and run the forward under autocast",
           "or use bfloat16, or an eps of 1e-4 or more"});
    } else {
      blame(CauseKind::OptimizerStep, fmt::format("This {} makes them so", optimizer.type),
            {"see that its rate and weight decay are finite and small, its eps above zero, and any state that was "
             "loaded into it finite"});
    }
    tell(Role::Optimizer, "It is built here", optimizer.built_at);
  }

  const Process& process_;
  const NonFiniteFault& fault_;
  std::string_view op_;
  std::string word_;
  Finding finding_;
};

}  // namespace

Finding describe(const Process& process, const NonFiniteFault& fault) {
  return NonFiniteWording(process, fault).take();
}

std::string class_word(uint16_t classes) { return (classes & Operand::kNonFinite) == Operand::kInf ? "Inf" : "NaN"; }

}  // namespace gradblame
