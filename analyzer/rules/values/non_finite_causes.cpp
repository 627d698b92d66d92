#include "analyzer/rules/values/non_finite_causes.h"

#include <fmt/core.h>

#include "analyzer/causes/non_finite_origins.h"
#include "analyzer/causes/unread_values.h"
#include "analyzer/graph/origins.h"
#include "analyzer/graph/regions.h"
#include "analyzer/lore/numerics.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using Type = NonFiniteOrigin::Type;

constexpr Ordinal kOpsBeforeOldTensor = 100'000;
constexpr int kMostEarlierGraphs = 4;
constexpr const char* kAgainstDivergence =
    "lower the learning rate, warm it up or clip the gradients; and normalise the inputs and targets";

bool has_class(uint16_t classes, uint16_t wanted) { return (classes & wanted) != 0; }

class OnsetExplainer {
 public:
  explicit OnsetExplainer(const Onset& onset) : process_(*onset.process), finding_{.kind = FindingKind::NonFinite} {
    finding_.step = onset.step;
    if (onset.harm == Onset::Harm::Stuck && process_.scaler_updates > 0) {
      explain_backward(static_cast<uint32_t>(process_.with_ops_like(onset.backward)));  // The weights are still good.
      if (finding_.cause.kind == CauseKind::Unknown) explain_recurrence(onset.backward);
    } else if (onset.backward != kNone) {
      explain_backward(onset.backward);
      if (finding_.cause.kind == CauseKind::Unknown && onset.spoiler == nullptr) explain_recurrence(onset.backward);
    } else if (onset.spoiler != nullptr) {
      explain_step(*onset.spoiler, onset.spoiled);
    } else {
      explain_test(onset.tested);
    }
  }

  Finding take() && { return std::move(finding_); }

 private:
  void blame(CauseKind kind, std::string label, StackId stack, std::vector<std::string> fixes) {
    finding_.cause = {kind, std::move(label), process_.site(stack)};
    finding_.fixes = std::move(fixes);
  }

  void tell(Role role, std::string label, StackId stack) {
    Site site = process_.site(stack);
    if (site.location() != nullptr && site.brief() != finding_.cause.site.brief())
      finding_.story.push_back({role, std::move(label), std::move(site)});
  }

  std::string name_of_parameter(ParameterId id) const { return process_.spoken(process_.parameters[id].name); }

  void explain_backward(uint32_t index) {
    const Backward& backward = process_.backwards[index];
    finding_.step = backward.step;
    finding_.focus.backward = index;
    finding_.parameters = process_.names(process_.list(backward.non_finite));
    const NonFiniteOrigins origins(ValueGraph::leading_to(process_, index));
    const NodeId loss = origins.graph().node_at(backward.begin);
    if (backward.loss_classes == 0) return explain_derivative(origins, backward);
    finding_.message = "the loss became " + class_word(backward.loss_classes);
    const std::optional<NonFiniteOrigin> origin = loss != kNone ? origins.of_inputs(loss) : std::nullopt;
    if (origin && (origins.classes().has_any() || origins.graph().node(origin->node).is_compiled()) &&
        (origin->node != loss || origin->type != Type::Outside))
      return explain_origin(origins, *origin);
    blame_without_line("It is so when it reaches this backward", backward.stack);
  }

  // While the weights stay good, the same NaN comes again, and the recorder then reads a device's backward in full.
  void explain_recurrence(uint32_t first) {
    const auto later = std::span(process_.backwards).subspan(first);
    const auto full = std::ranges::find_if(later, [](const Backward& each) { return each.has_all_values(); });
    if (full == later.begin() || full == later.end() ||
        !std::all_of(later.begin(), full + 1, std::mem_fn(&Backward::is_non_finite)))
      return;
    const Finding without_line = std::exchange(finding_, {.kind = FindingKind::NonFinite});
    explain_backward(first + static_cast<uint32_t>(full - later.begin()));
    // With an optimizer that is not seen, it may be the weights after all.
    const bool is_op = finding_.cause.kind == CauseKind::ForwardOp || finding_.cause.kind == CauseKind::BackwardOp;
    if (!is_op) finding_ = without_line;
    finding_.step = without_line.step;
  }

  void blame_without_line(std::string label, StackId stack) {
    blame(CauseKind::Unknown, std::move(label), stack, {check_ops_advice(process_)});
    finding_.rerun_option = kCheckOps;
  }

  void explain_unread(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueNode& op = origins.graph().node(origin.node);
    const auto [first, last, last_finite] = unread_stretch_before(origins, origin.node);
    const auto named = [&](ModuleId module) { return fmt::format("module `{}`", process_.module_label(module)); };
    const std::string where = first == 0      ? ""
                              : first == last ? " in " + named(first)
                                              : fmt::format(" from {} to {}", named(first), named(last));
    blame_without_line(fmt::format("It first shows at `{}`, after ops{} whose values were not read", op.name, where),
                       op.stack);
    if (last_finite == kNone) return;
    const ValueNode& earlier = origins.graph().node(last_finite);
    const std::vector<Call> calls = process_.code.calls(earlier.stack);
    const auto in_module = std::ranges::find_if(calls, &Call::module);
    const std::string place = in_module != calls.end() && first != last ? " in " + named(in_module->module) : "";
    finding_.story.push_back({Role::Made, fmt::format("The result of `{}`{} was still finite", earlier.name, place),
                              process_.site(earlier.stack)});
  }

  // `seen` is the op at whose derivative it first showed, if any.
  void explain_unread_derivative(const NonFiniteOrigins& origins, const Backward& backward, NodeId seen) {
    if (backward.non_finite == 0) return blame_without_line("It happens in this backward", backward.stack);
    const ParameterId first = process_.list(backward.non_finite)[0];
    if (const NodeId node = unread_op_on_hidden_values(origins, backward, first); node != kNone) {
      finding_.focus.cause = origins.graph().node(node).ordinal;
      return explain_hidden(origins, node, *origins.of_result(node));
    }
    if (seen == kNone) {
      return blame_without_line(
          fmt::format("It happens in this backward, and first shows in the gradient of `{}`", name_of_parameter(first)),
          backward.stack);
    }
    const ValueNode& op = origins.graph().node(seen);
    blame_without_line(
        fmt::format("It first shows at the derivative of `{}`, after others whose values were not read", op.name),
        op.stack);
  }

  void explain_test(Ordinal tested) {
    const uint32_t last = process_.backward_before(tested);
    const NonFiniteOrigins origins(ValueGraph(process_, last != kNone ? process_.backwards[last].begin : 1, tested));
    const NodeId node = origins.graph().node_at(tested);
    const NonFiniteOrigin* origin = origins.of_result(node);
    finding_.message = "a value in forward became " + class_word(origin != nullptr ? origin->classes : 0);
    if (origin != nullptr) explain_origin(origins, *origin);
  }

  void explain_derivative(const NonFiniteOrigins& origins, const Backward& backward) {
    const std::string word = backward.failed() ? "NaN" : class_word(backward.turned.classes);
    finding_.message = fmt::format("a finite loss gave gradients that are {}", word);
    const NodeId node = origins.graph().node_at(backward.failed() ? backward.failed_op : backward.turned.op);
    if (node == kNone || backward.turned.is_only_first_seen) return explain_unread_derivative(origins, backward, node);
    const ValueNode& op = origins.graph().node(node);
    finding_.focus.cause = op.ordinal;
    finding_.focus.classes = backward.turned.classes;
    const NonFiniteOrigin* hidden = op.kind == Kind::Op ? origins.of_result(node) : nullptr;
    const std::optional<numerics::Hazard> hazard = numerics::backward_hazard(op.name);
    if (hidden != nullptr && hidden->is_certain && !(hazard && hidden->type == Type::Constant)) {
      explain_hidden(origins, node, *hidden);
    } else if (hazard) {
      blame(CauseKind::BackwardOp, fmt::format("The derivative of `{}` {}", op.name, hazard->reason), op.stack,
            {std::string(hazard->fix)});
      finding_.remarks = {"That holds also for entries that the loss does not use, since zero times Inf is NaN."};
    } else if (op.kind == Kind::Function) {
      explain_function(origins.graph(), node, CauseKind::BackwardOp, "backward");
    } else if (has_class(backward.turned.classes, Operand::kHalf)) {
      blame(CauseKind::BackwardOp, fmt::format("The gradient of `{}` overflows float16", op.name), op.stack,
            {process_.scaler_updates > 0 ? "step through scaler.step(), which drops such steps; or use bfloat16"
                                         : "use bfloat16, or float32 for this part; or scale the loss down"});
    } else {
      blame(CauseKind::BackwardOp, fmt::format("The derivative of `{}` makes it of finite gradients", op.name),
            op.stack,
            {"keep its input away from where its slope is infinite; if the gradients have been growing, " +
             std::string(kAgainstDivergence)});
    }
  }

  // The forward's own NaN or Inf was masked out of the loss.
  void explain_hidden(const NonFiniteOrigins& origins, NodeId node, const NonFiniteOrigin& hidden) {
    const ValueNode& op = origins.graph().node(node);
    const uint16_t result = origins.classes().of_result(node);
    const std::optional<numerics::Hazard> hazard = hidden.node != node || hidden.type != Type::Op ? std::nullopt
                                                   : hidden.mask != kNone ? numerics::masked_hazard(op.name)
                                                                          : numerics::forward_hazard(op.name, result);
    blame(CauseKind::BackwardOp,
          hazard ? fmt::format("`{}` {}. The loss leaves those entries out, but backward goes through them", op.name,
                               hazard->reason)
                 : fmt::format("`{}` works on entries that are {}. The loss leaves them out, but backward goes through "
                               "them",
                               op.name, class_word(result)),
          op.stack,
          {"select or replace those entries before this op, and not after it: `where` and masks give them a gradient "
           "of zero, and zero times NaN or Inf is NaN"});
    if (hazard) finding_.fixes.push_back("or " + std::string(hazard->fix));
    tell(Role::Made,
         hidden.type == Type::Op || hidden.type == Type::Constant ? "They come from here" : "They come in here",
         origins.graph().node(hidden.mask != kNone ? hidden.mask : hidden.node).stack);
  }

  void explain_function(const ValueGraph& graph, NodeId node, CauseKind kind, std::string_view pass) {
    const ValueNode& function = graph.node(node);
    if (function.is_compiled()) {
      finding_.rerun_option = kEager;
      return blame(CauseKind::Unknown,
                   fmt::format("It first shows after the {} of this compiled region, whose values are not read", pass),
                   call_of_region(graph, node), {kRunEager});
    }
    blame(kind, fmt::format("It begins in the {} of `{}`", pass, function.name), function.stack,
          {fmt::format("guard the divisions, roots and logarithms in that {}, and fill all that it allocates", pass)});
  }

  void explain_origin(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueNode& op = origins.graph().node(origin.node);
    const std::string word = class_word(origin.classes);
    finding_.focus.cause = op.ordinal;
    switch (origin.type) {
      case Type::Op:
        explain_op(origins, origin);
        break;
      case Type::Constant:
        blame(CauseKind::ForwardOp, fmt::format("`{}` brings in Inf here, and the loss uses such an entry", op.name),
              op.stack,
              {"see that no target or label points at a masked entry, and that no sum or mean runs over one"});
        break;
      case Type::Parameter:
        return explain_parameter(origins, origin);
      case Type::Gradient:
        if (const uint32_t last = process_.backward_before(op.ordinal);
            last != kNone && process_.backwards[last].is_non_finite() && ++depth_ <= kMostEarlierGraphs)
          return explain_backward(last);
        [[fallthrough]];
      case Type::Received:
        return blame(CauseKind::Unknown, fmt::format("The {} arrives here from another rank", word), op.stack,
                     {"record every rank, and report on their traces together"});
      case Type::Unread:
        return explain_unread(origins, origin);
      case Type::Uninitialised:
        blame(CauseKind::BadInput, "This memory is not initialised, and is read before all of it is written",
              origins.graph().node(origin.mask).stack, {"allocate it with zeros, or write every entry first"});
        tell(Role::Read, fmt::format("`{}` finds {} in it", op.name, word), op.stack);
        break;
      case Type::Outside:
        if (explain_old_tensor(origin.tensor, origins.graph().node(0).ordinal)) return;
        explain_input(op, word, origins.classes().parameter_written_by(origin.node));
        break;
    }
    if (origin.turned != kNone) {
      const ValueNode& turned = origins.graph().node(origin.turned);
      tell(Role::Carried, fmt::format("`{}` makes NaN of that Inf", turned.name), turned.stack);
    }
  }

  void explain_input(const ValueNode& reader, const std::string& word, ParameterId written) {
    if (written != kNone) {
      return blame(CauseKind::BadInput,
                   fmt::format("The values that are loaded into `{}` here hold {}", name_of_parameter(written), word),
                   reader.stack,
                   {"load weights that are finite, such as an earlier checkpoint, or replace those entries"});
    }
    blame(CauseKind::BadInput,
          fmt::format("The {} comes in with the data: `{}` is the first op to read it", word, reader.name),
          reader.stack,
          {"drop or fill in such values where the data is prepared: look for missing entries, and for a column that is "
           "divided by a spread of zero"});
  }

  // It may have been computed long before, as when a data set is normalised once.
  bool explain_old_tensor(TensorId tensor, Ordinal before) {
    Making making = making_of(process_, tensor, before);
    for (int views = 0; making.is_view() && views < kMostEarlierGraphs; ++views)
      making = making_of(process_, making.op.inputs[0].id, making.ordinal);
    if (making.ordinal == 0 || ++depth_ > kMostEarlierGraphs) return false;
    const NonFiniteOrigins origins(
        ValueGraph(process_, making.ordinal - std::min(making.ordinal - 1, kOpsBeforeOldTensor), making.ordinal));
    const NonFiniteOrigin* origin = origins.of_result(origins.graph().node_at(making.ordinal));
    if (origin != nullptr) explain_origin(origins, *origin);
    return origin != nullptr;
  }

  void explain_op(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueGraph& graph = origins.graph();
    const ValueNode& op = graph.node(origin.node);
    if (op.kind == Kind::Function || op.is_compiled())
      return explain_function(graph, origin.node, CauseKind::ForwardOp, "forward");
    std::string_view feeder;
    uint16_t inputs = 0;
    bool is_feeder_masked = false;
    for (const ValueEdge& edge : graph.inputs(origin.node)) {
      inputs |= origins.classes().of_input(origin.node, edge);
      const NodeId maker = origins.classes().source_of(edge).from;
      feeder = maker != kNone ? graph.node(maker).name : "";
      is_feeder_masked = maker != kNone && std::ranges::any_of(graph.inputs(maker), [&](const ValueEdge& each) {
                           return origins.of_result(each.from) != nullptr;
                         });
    }
    const std::optional<numerics::Hazard> hazard = origin.mask != kNone
                                                       ? numerics::masked_hazard(op.name)
                                                       : numerics::forward_hazard(op.name, origin.classes, feeder);
    const auto say_of_op = [&](std::string_view reason, std::string_view fix) {
      blame(CauseKind::ForwardOp, fmt::format("`{}` {}", op.name, reason), op.stack, {std::string(fix)});
    };
    const bool is_half_overflow = has_class(origin.classes, Operand::kHalf) && has_class(origin.classes, Operand::kInf);
    if (has_class(inputs, Operand::kHuge) && origin.mask == kNone && !is_half_overflow) {
      const bool has_grown = finding_.step > 1 && !process_.steps.empty();
      say_of_op(has_grown ? "overflows, as its input has grown beyond 1e12: the training has diverged"
                          : "overflows, as its input is beyond 1e12",
                has_grown ? kAgainstDivergence : "normalise the data, and check how the weights are initialised");
      if (has_grown) tell(Role::Optimizer, "The rate is set here", process_.optimizers.begin()->second.built_at);
    } else if (op.name.starts_with("log") && feeder == "softmax" && is_feeder_masked) {
      say_of_op("takes the logarithm of a masked entry's probability, which is zero",
                "leave the masked entries out before any sum or mean, and use log_softmax for the others");
    } else if (hazard) {
      say_of_op(hazard->reason, hazard->fix);
      finding_.focus.classes = origin.classes;
      if (has_class(origin.classes, Operand::kHalf) && origin.mask == kNone)
        finding_.fixes.emplace_back("compute this in float32: float16 ends at 65504, and rounds 1e-8 to zero");
    } else if (origin.mask != kNone) {
      say_of_op("makes NaN of a mask's Inf", "mask with the type's lowest finite number, or after this op");
    } else if (op.name.starts_with("mul") && !is_half_overflow) {
      say_of_op("is given a plain number that is Inf or NaN, and zero times Inf is NaN too",
                "for a mask, use masked_fill or where; else check where that number comes from");
    } else if (is_half_overflow) {
      say_of_op("overflows float16, which ends at 65504",
                "compute this in float32 or bfloat16, or scale the values down first");
    } else {
      say_of_op(fmt::format("makes {} of finite inputs", class_word(origin.classes)),
                numerics::fills(op.name) ? "fill in a finite number, or mask those entries before the next op"
                                         : "check the range of its inputs, and any plain number that it is given");
    }
    if (origin.mask != kNone) tell(Role::Made, "The mask is applied here", graph.node(origin.mask).stack);
  }

  void explain_parameter(const NonFiniteOrigins& origins, const NonFiniteOrigin& origin) {
    const ValueNode& reader = origins.graph().node(origin.node);
    const Parameter& parameter = process_.parameters[origin.parameter];
    // Weights are read only at some steps, so the step that spoiled this one may have passed unnoticed.
    auto step = std::ranges::lower_bound(process_.steps, reader.ordinal, {}, &Step::ordinal);
    while (!has_class(parameter.values.first_classes, Operand::kNonFinite) && step != process_.steps.begin()) {
      if (has_parameter(process_.list((--step)->with_gradient), origin.parameter) && ++depth_ <= kMostEarlierGraphs)
        return explain_step(*step, {origin.parameter});
    }
    const std::string name = name_of_parameter(origin.parameter), word = class_word(origin.classes);
    const std::optional<Switch> creation = last_switch_of(process_, parameter.tensor, reader.ordinal);
    const StackId made = creation && creation->trainable ? creation->stack : parameter.declared_at;
    if (process_.code.code_at(made).call({"empty", "empty_like", "Tensor", "FloatTensor"}) != nullptr) {
      blame(CauseKind::BadInput, fmt::format("`{}` is made here of memory that is not initialised", name), made,
            {say(process_, "initialise it, as with {torch}nn{member}init{member}normal_")});
      return tell(Role::Read, fmt::format("`{}` finds {} in it", reader.name, word), reader.stack);
    }
    blame(CauseKind::BadInput,
          fmt::format("`{}` holds {} that no step put there, and `{}` reads it here", name, word, reader.name),
          reader.stack, {"check the weights that are loaded into it; if none are, as after to_empty(), initialise it"});
    tell(Role::Made, "It is made here", parameter.declared_at);
  }

  bool is_replayed(const Step& step) const {
    const uint32_t last = process_.backward_before(step.ordinal);
    bool has_replay = false;
    process_.trace.visit(
        last != kNone ? process_.backwards[last].end : 1, step.ordinal, [&](Ordinal, const Event& event) {
          has_replay = has_replay || (event.kind == Kind::Op && process_.trace.text(event.name) == ops::kGraphReplay);
        });
    return has_replay;
  }

  void explain_step(const Step& step, const ParameterList& spoiled) {
    const Optimizer& optimizer = process_.optimizers.at(step.optimizer);
    const ParameterValues& values = process_.parameters[spoiled[0]].values;
    const uint32_t last = process_.backward_before(step.ordinal);
    finding_.step = step.step;
    finding_.parameters = process_.names(spoiled);
    finding_.message = "a step on finite gradients left weights that are not finite";
    finding_.focus = {};
    if (is_replayed(step)) {
      finding_.message =
          "weights became " + class_word(values.spoiled_classes) + " in a step whose backward was not seen";
      return blame(CauseKind::Unknown,
                   "It happens in the CUDA graph that is replayed for this step, whose values are not read", step.stack,
                   {"for the line, run again without CUDA graphs"});
    }
    if (last != kNone) {
      finding_.focus.backward = last;
      if (explain_change_of_gradients(process_.backwards[last].end, step.ordinal)) return;
    }
    const bool is_half = has_class(values.first_classes, Operand::kHalf);
    blame(CauseKind::OptimizerStep,
          is_half ? fmt::format("This {} steps in float16, where small squares and an eps such as 1e-8 are zero",
                                optimizer.type)
                  : fmt::format("This {} makes them so", optimizer.type),
          step.stack,
          is_half ? std::vector<std::string>{"keep the weights in float32, and run the forward under autocast",
                                             "or use bfloat16, or an eps of 1e-4 or more"}
                  : std::vector<std::string>{"see that its rate and weight decay are finite and small, its eps above "
                                             "zero, and any state that was loaded into it finite"});
    tell(Role::Optimizer, "It is built here", optimizer.built_at);
  }

  // The program's own code between backward and the step, such as a division by the gradients' norm.
  bool explain_change_of_gradients(Ordinal first, Ordinal last) {
    const NonFiniteOrigins origins(ValueGraph(process_, first, last));
    const ValueGraph& graph = origins.graph();
    for (NodeId node = 0; node < graph.nodes().size(); ++node) {
      const NonFiniteOrigin* origin = origins.of_result(node);
      const auto is_stepped = [&](const ValueEdge& edge) {
        const ValueEdge& source = origins.classes().source_of(edge);
        return source.is_gradient() || (edge.written() && source.parameter != kNone);
      };
      if (origin == nullptr || origin->type != Type::Op || std::ranges::none_of(graph.inputs(node), is_stepped))
        continue;
      finding_.message = "finite gradients became " + class_word(origin->classes) + " before the step";
      explain_origin(origins, *origin);
      return true;
    }
    return false;
  }

  const Process& process_;
  Finding finding_;
  int depth_ = 0;
};

}  // namespace

std::string class_word(uint16_t classes) { return (classes & Operand::kNonFinite) == Operand::kInf ? "Inf" : "NaN"; }

std::string check_ops_advice(const Process& process) {
  return python_or_cpp(process, "for the line, run again with `gradblame run --values ops`",
                       "for the line, run again with GRADBLAME_VALUES=ops");
}

Finding explain_onset(const Onset& onset) { return OnsetExplainer(onset).take(); }

}  // namespace gradblame
