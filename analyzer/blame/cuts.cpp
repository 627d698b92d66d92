#include "analyzer/blame/cuts.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/blame/control_flow.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr const char* kCutHere = "The gradient is cut here";

Cut cut_at(const ValueGraph& graph, NodeId id, std::string kind, std::string label, std::string fix) {
  return {{std::move(kind), std::move(label), graph.process().site(graph.node(id).stack)}, std::move(fix)};
}

bool rebuilds_tensor(std::string_view source) {
  return contains(source, "tensor(") || contains(source, "Tensor(") || contains(source, "new_tensor(");
}

Cut describe_exit(const ValueGraph& graph, NodeId id) {
  const std::string source = graph.process().code.source_of(graph.node(id).stack);
  const std::string label = "The value leaves autograd here";
  if (rebuilds_tensor(source) && !contains(source, ".item()") && !contains(source, "numpy(")) {
    return cut_at(graph, id, "left-autograd", label,
                  "combine tensors with torch.stack or torch.cat; torch.tensor(...) copies only their numbers");
  }
  if (graph.node(id).name == "resolve_neg") {
    return cut_at(graph, id, "left-autograd", label,
                  "do this computation with torch ops, or in an autograd.Function that gives its derivative");
  }
  return cut_at(graph, id, "left-autograd", label,
                "keep the tensor in the loss, and turn it into a number only for logging");
}

Cut describe_detach(const ValueGraph& graph, NodeId id) {
  const Code& code = graph.process().code;
  const std::string source = code.source_of(graph.node(id).stack);
  if (code.is_inside(graph.node(id).stack, "/nn/parameter.py") ||
      (!contains(source, "detach") && contains(source, "Parameter("))) {
    return cut_at(graph, id, "detach", "nn.Parameter makes a new leaf here, without the value's history",
                  "use the computed tensor as it is, without nn.Parameter");
  }
  if (!contains(source, "detach") && rebuilds_tensor(source)) {
    return cut_at(graph, id, "left-autograd", "The value is copied without its history here",
                  "use the tensor as it is, or .clone() or .to(...); torch.tensor(...) copies only its numbers");
  }
  return cut_at(graph, id, "detach", kCutHere, "remove the detach");
}

Cut describe_function(const ValueGraph& graph, NodeId function) {
  const ValueNode& node = graph.node(function);
  if (node.barrier == Barrier::GradOff) return describe_grad_off(graph, function);
  if (is_reentrant_checkpoint(node)) {
    Cut cut = cut_at(graph, function, "reentrant-checkpoint",
                     "No input of this reentrant checkpoint requires grad, so nothing in it is trained",
                     "pass use_reentrant=False");
    if (graph.process().code.has_file(node.stack, "/transformers/")) {
      cut.fix =
          "pass gradient_checkpointing_kwargs={\"use_reentrant\": False}, or call model.enable_input_require_grads()";
    }
    return cut;
  }
  return cut_at(graph, function, "custom-function",
                fmt::format("{} uses the value, but autograd cannot see inside it", node.name),
                fmt::format("pass the tensor to {}.apply, and return its gradient from backward", node.name));
}

std::string substitute_for(std::string_view op) {
  if (op == "argmax" || op == "argmin" || op == "max" || op == "min" || op == "topk") {
    return "give the loss the scores themselves, or a softmax-weighted average, and take the index only for metrics";
  }
  if (op == "to" || op == "_to_copy" || op == "type_as")
    return "keep the value in floating point, or pass it straight through: x + (x.round() - x).detach()";
  if (op == "multinomial" || op == "bernoulli")
    return "sample with F.gumbel_softmax or rsample(), or add a log-probability term to the loss";
  return "use a smooth substitute such as a sigmoid, or pass the gradient straight through: soft + (hard - "
         "soft).detach()";
}

// The decorator runs inside torch, so its own line is on no stack; it stands above the function that it wraps.
std::optional<Site> decorator_site(const Process& process, StackId op, StackId switched) {
  const Code& code = process.code;
  if (!code.is_inside(switched, "/utils/_contextlib.py")) return std::nullopt;
  const std::vector<Call> calls = code.own_calls(op);
  const size_t depth = code.own_calls(switched).size();
  if (depth >= calls.size()) return std::nullopt;
  const Call& wrapped = calls[depth];
  for (uint32_t line = wrapped.function_line; line < wrapped.line && line - wrapped.function_line < 16; ++line) {
    const std::string_view source = code.source_line(wrapped.file_id, line);
    if (contains(source, "@") && (contains(source, "_grad") || contains(source, "inference_mode")))
      return process.site_at_line(wrapped.stack, line);
  }
  return process.site(op);
}

}  // namespace

Cut describe_grad_off(const ValueGraph& graph, NodeId id) {
  const Process& process = graph.process();
  const ValueNode& node = graph.node(id);
  Cut cut = cut_at(graph, id, "no-grad", "This ran with grad mode off", "run this part with grad mode on");
  if (process.code.location(node.grad_off_at) == 0) return cut;
  cut.story.push_back({"cut", "so this ran without a graph", cut.cause.site});
  cut.cause.label = "Grad mode is switched off here";
  if (const auto decorator = decorator_site(process, node.stack, node.grad_off_at)) {
    cut.cause.site = *decorator;
    cut.fix = "remove the decorator, or move the part that must learn out of this function";
    return cut;
  }
  cut.cause.site = process.site(node.grad_off_at);
  const std::string source = process.code.source_of(node.grad_off_at);
  const bool is_left_off = contains(source, "set_grad_enabled") && !mentions(source, "with");
  cut.fix = is_left_off
                ? "use `with torch.no_grad():` instead, which switches grad mode on again however the block is left"
                : "move the part that must learn out of this block";
  return cut;
}

Cut describe_cut(const ValueGraph& graph, NodeId id) {
  const ValueNode& node = graph.node(id);
  switch (node.barrier) {
    case Barrier::Detach:
      return describe_detach(graph, id);
    case Barrier::Data:
      return cut_at(graph, id, "data", "`.data` gives the values without their history",
                    "use the tensor itself, without .data");
    case Barrier::GradOff:
      return describe_grad_off(graph, id);
    case Barrier::InsideFunction:
      return describe_function(graph, node.function != kNone ? node.function : id);
    case Barrier::Exit:
      return describe_exit(graph, id);
    case Barrier::Collective:
      return cut_at(graph, id, "left-autograd", "What this collective returns has no history",
                    contains(node.name, "gather")
                        ? "put the local tensor back in its slot (parts[rank] = local), or gather with "
                          "torch.distributed.nn.functional.all_gather"
                        : "use its counterpart in torch.distributed.nn.functional, which has a derivative");
    case Barrier::None:
    case Barrier::NoDerivative:
      break;
  }
  if (node.kind == Kind::Function) return describe_function(graph, id);
  return cut_at(graph, id, "non-differentiable-op", fmt::format("`{}` has no derivative", node.name),
                substitute_for(node.name));
}

bool may_come_back(const ValueGraph& graph, NodeId exit, NodeId loss) {
  const Code& code = graph.process().code;
  const auto inputs = graph.inputs(exit);
  const auto roots = graph.inputs(loss);
  if (inputs.empty() || !inputs[0].floating()) return false;
  if (!roots.empty() && roots[0].from != kNone && roots[0].from < exit) return false;
  const Call call = code.call(code.location(graph.node(exit).stack));
  const ControlFlow flow(code, call);
  const std::string_view statement = flow.statement_text(call.line);
  const auto is_called = [&](std::string_view name) {
    return contains(statement.substr(0, statement.find('(')), name);
  };
  if (is_called("print") || is_called("log.") || is_called(".log") || is_called("logger") || is_called("add_scalar") ||
      is_called("postfix")) {
    return contains(statement.substr(0, statement.find('(')), "=");
  }
  return !mentions(statement, "if") || mentions(statement, "else");
}

}  // namespace gradblame
