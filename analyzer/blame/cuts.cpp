#include "analyzer/blame/cuts.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr const char* kCutHere = "The gradient is cut here";
constexpr const char* kLendWeights =
    "hand the computed weights to the layer with torch.func.functional_call, or to its F.* form, and leave its own "
    "Parameter alone";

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
  if (contains(source, "math."))
    return cut_at(graph, id, "left-autograd", label, "use torch's own function: those of `math` return plain numbers");
  if (!contains(source, ".item") && !contains(source, "float(")) {
    return cut_at(graph, id, "left-autograd", label,
                  "this call takes the tensor as a plain number: write the same formula with ops that take tensors");
  }
  return cut_at(graph, id, "left-autograd", label,
                "keep the tensor in the loss, and turn it into a number only for logging");
}

Cut describe_detach(const ValueGraph& graph, NodeId id) {
  const Code& code = graph.process().code;
  const std::string source = code.source_of(graph.node(id).stack);
  if (code.is_inside(graph.node(id).stack, "/nn/parameter.py") ||
      (!contains(source, "detach") && contains(source, "Parameter("))) {
    return cut_at(
        graph, id, "detach", "nn.Parameter makes a new leaf here, without the value's history",
        contains(source, ".weight") ? kLendWeights : "use the computed tensor as it is, without nn.Parameter");
  }
  if (code.call(graph.node(id).stack).function.ends_with("_save_to_state_dict")) {
    return cut_at(graph, id, "detach", "state_dict() detaches what it returns",
                  "use named_parameters(), or state_dict(keep_vars=True)");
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
                     (node.flags & kInOpenFunction) != 0
                         ? "This reentrant checkpoint gives no history to a tensor that it returns inside a container"
                         : "No tensor argument of this reentrant checkpoint requires grad, so nothing in it is trained",
                     "pass use_reentrant=False");
    const Code& code = graph.process().code;
    if (contains(code.call(code.location(node.stack)).file, "/transformers/")) {
      cut.fix = fmt::format(
          "pass gradient_checkpointing_kwargs={{\"use_reentrant\": False}} to {}, or call "
          "model.enable_input_require_grads()",
          code.has_file(node.stack, "/transformers/trainer.py") ? "TrainingArguments"
                                                                : "model.gradient_checkpointing_enable");
    }
    return cut;
  }
  return cut_at(graph, function, "custom-function",
                fmt::format("{} uses the value, but autograd cannot see inside it", node.name),
                fmt::format("pass the tensor to {}.apply, and return its gradient from backward", node.name));
}

std::string substitute_for(std::string_view op) {
  if (op == "topk") return "multiply what was chosen by the values that topk returns, so that the scores can learn";
  if (op == "argmax" || op == "argmin" || op == "max" || op == "min") {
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

// A context manager of the program's own also yields inside its block, but contextlib stands between them.
bool runs_in_function_of(const Code& code, StackId op, StackId block) {
  const Call opener = code.call(code.location(block));
  const std::vector<Call> calls = code.calls(op);
  return code.has_file(block, "/contextlib.py") || std::any_of(calls.begin(), calls.end(), [&](const Call& call) {
           return call.file == opener.file && call.function == opener.function;
         });
}

Cut describe_data(const ValueGraph& graph, NodeId id) {
  if (graph.node(id).name == "data") {
    return cut_at(graph, id, "data", "`.data` gives the values without their history",
                  "use the tensor itself, without .data");
  }
  const std::string source = graph.process().code.source_of(graph.node(id).stack);
  return cut_at(graph, id, "data", "A write through `.data` takes the values and leaves their history behind",
                contains(source, "weight") || contains(source, "param")
                    ? kLendWeights
                    : "compute a new tensor, or write to the tensor itself, without .data");
}

}  // namespace

Cut describe_grad_off(const ValueGraph& graph, NodeId id) {
  const Process& process = graph.process();
  const ValueNode& node = graph.node(id);
  Cut cut = cut_at(graph, id, "no-grad", "This ran with grad mode off", "run this part with grad mode on");
  if (process.code.location(node.grad_off_at) == 0) return cut;
  if (process.code.is_inside(node.grad_off_at, "/distributions/")) {
    cut.cause.label = "sample() draws with grad mode off";
    cut.fix = "draw with rsample(), or add a log_prob() term to the loss where the distribution has no rsample()";
    return cut;
  }
  cut.story.push_back({"cut", "so this ran without a graph", cut.cause.site});
  cut.cause.label = "Grad mode is switched off here";
  if (const auto decorator = decorator_site(process, node.stack, node.grad_off_at)) {
    cut.cause.site = *decorator;
    cut.fix = "remove the decorator, or move the part that must learn out of this function";
    return cut;
  }
  cut.cause.site = process.site(node.grad_off_at);
  const std::string source = process.code.source_of(node.grad_off_at);
  const bool is_block = mentions(source, "with") || contains(source, "Guard");
  if (!is_block && (contains(source, "_enabled") || contains(source, "__enter__"))) {
    cut.fix =
        "use `with torch.no_grad():` instead, which switches grad mode on again however the block is left, or call "
        "torch.set_grad_enabled(True) before training";
  } else if (contains(source, "set_grad_enabled") && !contains(source, "(False)")) {
    cut.fix = "make this condition true while the model trains";
  } else if (is_block && !runs_in_function_of(process.code, node.stack, node.grad_off_at)) {
    cut.fix = "leave this block before training goes on: a `yield` inside it keeps grad mode off for the caller";
  } else {
    cut.fix = "move the part that must learn out of this block";
  }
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
  return cut_at(graph, id, "non-differentiable-op",
                node.tracks_gradient ? fmt::format("The indices that `{}` returns have no derivative", node.name)
                : node.name == "to"  ? "A cast to integers has no derivative"
                                     : fmt::format("`{}` has no derivative", node.name),
                substitute_for(node.name));
}

}  // namespace gradblame
