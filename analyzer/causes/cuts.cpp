#include "analyzer/causes/cuts.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/control/control_flow.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

using syntax::Expression;

Cut cut_at(const ValueGraph& graph, NodeId id, CauseKind kind, std::string label, Remedy remedy) {
  return {{kind, std::move(label), graph.process().site(graph.node(id).stack)}, remedy};
}

bool rebuilds_tensor(const Expression& line) { return line.call(api::kMakingTensor) != nullptr; }

Remedy remedy_for_exit(const ValueGraph& graph, NodeId id) {
  const Expression line = graph.process().code.code_at(graph.node(id).stack);
  if (rebuilds_tensor(line) && line.call({api::kItem, api::kNumpy}) == nullptr) return Remedy::StackTensors;
  if (graph.node(id).has(ops::GivesArray)) return Remedy::UseTorchOps;
  if (line.reads_variable({api::kMath})) return Remedy::UseTorchMath;
  return line.call(api::kGivingNumber) == nullptr ? Remedy::PassTensors : Remedy::KeepTensorInLoss;
}

Cut describe_detach(const ValueGraph& graph, NodeId id) {
  const Code& code = graph.process().code;
  const StackId stack = graph.node(id).stack;
  const Expression line = code.code_at(stack);
  if (graph.node(id).has(ops::ReturnsGradients))
    return cut_at(graph, id, CauseKind::NoCreateGraph, "The gradient that this returns has no graph of its own",
                  Remedy::CreateGraph);
  const bool is_explicit = line.call(api::kDetaching) != nullptr;
  if (code.is_inside(stack, FrameRole::NewParameter) || (!is_explicit && line.call({api::kParameter}) != nullptr)) {
    return cut_at(graph, id, CauseKind::Detach, "nn.Parameter makes a new leaf here, without the value's history",
                  line.reads_attribute({api::kWeight}) ? Remedy::LendWeights : Remedy::DropParameter);
  }
  if (code.call(stack).is(FrameRole::StateDictSaving))
    return cut_at(graph, id, CauseKind::Detach, "state_dict() detaches what it returns", Remedy::KeepVariables);
  if (!is_explicit && rebuilds_tensor(line))
    return cut_at(graph, id, CauseKind::LeftAutograd, "The value is copied without its history here",
                  Remedy::KeepHistoryOfCopy);
  return cut_at(graph, id, CauseKind::Detach, "The gradient is cut here", Remedy::RemoveDetach);
}

Remedy remedy_for_checkpoint(const Code& code, StackId stack) {
  if (!code.own_call(stack).is(FrameRole::Transformers)) return Remedy::NonReentrant;
  return code.has_frame(stack, FrameRole::TransformersTrainer) ? Remedy::NonReentrantInTrainer
                                                               : Remedy::NonReentrantInTransformers;
}

Cut describe_function(const ValueGraph& graph, NodeId function) {
  const ValueNode& node = graph.node(function);
  if (node.barrier == Barrier::GradOff) return describe_grad_off(graph, function);
  if (is_reentrant_checkpoint(node)) {
    return cut_at(graph, function, CauseKind::ReentrantCheckpoint,
                  (node.flags & kInOpenFunction) != 0
                      ? "This reentrant checkpoint gives no history to a tensor that it returns inside a container"
                      : "No tensor argument of this reentrant checkpoint requires grad, so nothing in it is trained",
                  remedy_for_checkpoint(graph.process().code, node.stack));
  }
  Cut cut =
      cut_at(graph, function, CauseKind::CustomFunction,
             fmt::format("{} uses the value, but autograd cannot see inside it", node.name), Remedy::PassToFunction);
  cut.function = node.name;
  return cut;
}

Remedy substitute_for(const ValueGraph& graph, NodeId id) {
  const ValueNode& op = graph.node(id);
  if (op.has(ops::PicksTop)) return Remedy::WeighByTopk;
  if (op.has(ops::PicksExtreme)) return Remedy::UseScores;
  if (op.has(ops::Converts)) return Remedy::StayFloating;
  if (op.has(ops::Samples)) return Remedy::RelaxSampling;
  if (!ops::tracked_twin_of(op.name).empty()) return Remedy::UseTrackedTwin;
  return op.has(ops::Compares) ? Remedy::UseSmoothOp : Remedy::UseOpWithDerivative;
}

// The decorator runs inside torch, so its own line is on no stack; it stands above the function that it wraps.
std::optional<Site> decorator_site(const Process& process, StackId op, StackId switched) {
  const Code& code = process.code;
  if (!code.is_inside(switched, FrameRole::GradModeDecorator)) return std::nullopt;
  const std::vector<Call> calls = code.own_calls(op);
  const size_t depth = code.own_calls(switched).size();
  if (depth >= calls.size()) return std::nullopt;
  const auto switches = [](const syntax::Access& read) { return is_one_of(read.last_name(), api::kGradModes); };
  for (const Guard& decorator : ControlFlow(code, calls[depth]).decorators_of(calls[depth].line)) {
    if (std::ranges::any_of(decorator.header->value.reads, switches))
      return process.site_at_line(calls[depth].stack, decorator.line);
  }
  return process.site(op);
}

// A context manager of the program's own also yields inside its block, but contextlib stands between them.
bool runs_in_function_of(const Code& code, StackId op, StackId block) {
  const Call opener = code.own_call(block);
  const std::vector<Call> calls = code.calls(op);
  return code.has_frame(block, FrameRole::ContextManager) ||
         std::any_of(calls.begin(), calls.end(),
                     [&](const Call& call) { return call.file == opener.file && call.function == opener.function; });
}

Remedy remedy_for_switch(const Code& code, const ValueNode& node) {
  const Expression line = code.code_at(node.grad_off_at);
  const bool is_with =
      std::ranges::count(code.statements_at(node.grad_off_at), Statement::Type::With, &Statement::type) > 0;
  if (!is_with && line.call(api::kSettingGradMode) != nullptr) return Remedy::UseBlock;
  const syntax::Invocation* setter = line.call({api::kSetGradEnabled});
  if (setter != nullptr && !setter->arguments.empty() && setter->arguments[0].literal != "False")
    return Remedy::MakeConditionTrue;
  return is_with && !runs_in_function_of(code, node.stack, node.grad_off_at) ? Remedy::LeaveBlockBeforeYield
                                                                             : Remedy::MoveOutOfBlock;
}

bool writes_parameter(const ValueGraph& graph, NodeId write) {
  const Event event = graph.process().event_at(graph.node(write).ordinal);
  TensorId target = event.inputs.empty() ? 0 : event.inputs[0].id;
  for (NodeId maker = graph.maker_of(target); graph.is_data(target) && maker < write && !graph.inputs(maker).empty();) {
    target = graph.inputs(maker)[0].tensor;
    write = std::exchange(maker, graph.maker_of(target));
  }
  return graph.process().meaning(target) != nullptr;
}

Cut describe_data(const ValueGraph& graph, NodeId id) {
  if (graph.node(id).has(ops::SharesMemory))
    return cut_at(graph, id, CauseKind::LeftAutograd,
                  "`from_blob` gives a tensor on the same memory, without its history", Remedy::DropBlob);
  if (graph.node(id).has(ops::GivesData))
    return cut_at(graph, id, CauseKind::Data, say(graph.process(), "`{data}` gives the values without their history"),
                  Remedy::DropData);
  return cut_at(graph, id, CauseKind::Data,
                say(graph.process(), "A write through `{data}` takes the values and leaves their history behind"),
                writes_parameter(graph, id) ? Remedy::LendWeights : Remedy::WriteWithoutData);
}

}  // namespace

Site site_of_switch(const Process& process, StackId op, StackId switched) {
  return decorator_site(process, op, switched).value_or(process.site(switched));
}

Cut describe_grad_off(const ValueGraph& graph, NodeId id) {
  const Process& process = graph.process();
  const ValueNode& node = graph.node(id);
  Cut cut = cut_at(graph, id, CauseKind::NoGrad, "This ran with grad mode off", Remedy::SwitchGradOn);
  if (process.code.location(node.grad_off_at) == 0) return cut;
  if (process.code.is_inside(node.grad_off_at, FrameRole::Distribution))
    return cut_at(graph, id, CauseKind::NoGrad, "sample() draws with grad mode off", Remedy::Reparameterize);
  cut.story.push_back({Role::Cut, "so this ran without a graph", cut.cause.site});
  cut.cause.label = "Grad mode is switched off here";
  const std::optional<Site> decorator = decorator_site(process, node.stack, node.grad_off_at);
  cut.cause.site = decorator ? *decorator : process.site(node.grad_off_at);
  cut.remedy = decorator ? Remedy::RemoveDecorator : remedy_for_switch(process.code, node);
  // An optimizer's step must run without a graph, so only the forward in its closure can be let off.
  const Code& code = process.code;
  const StackId inside = decorator ? node.grad_off_at : code.caller(code.location(node.grad_off_at));
  if (code.call(code.skip(inside, FrameRole::GradMode)).is(FrameRole::OptimizerStep))
    cut.remedy = Remedy::EnableGradInClosure;
  return cut;
}

Cut describe_cut(const ValueGraph& graph, NodeId id) {
  const ValueNode& node = graph.node(id);
  switch (node.barrier) {
    case Barrier::Detach:
      return describe_detach(graph, id);
    case Barrier::Data:
      return describe_data(graph, id);
    case Barrier::GradOff:
      return describe_grad_off(graph, id);
    case Barrier::InsideFunction:
      return describe_function(graph, node.function != kNone ? node.function : id);
    case Barrier::Exit:
      return cut_at(graph, id, CauseKind::LeftAutograd,
                    python_or_cpp(graph.process(), "The value leaves autograd here",
                                  "`item` takes the number out of autograd here"),
                    remedy_for_exit(graph, id));
    case Barrier::Collective:
      return cut_at(graph, id, CauseKind::LeftAutograd, "What this collective returns has no history",
                    node.has(ops::Gathers) ? Remedy::KeepLocalSlot : Remedy::UseDifferentiableCollective);
    case Barrier::None:
    case Barrier::NoDerivative:
      break;
  }
  if (node.kind == Kind::Function) return describe_function(graph, id);
  Cut cut = cut_at(graph, id, CauseKind::NonDifferentiableOp,
                   node.tracks_gradient ? fmt::format("The indices that `{}` returns have no derivative", node.name)
                   : node.has(ops::Converts) ? "A cast to integers has no derivative"
                                             : fmt::format("`{}` has no derivative", node.name),
                   substitute_for(graph, id));
  cut.function = ops::tracked_twin_of(node.name);
  return cut;
}

}  // namespace gradblame
