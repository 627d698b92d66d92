#include "analyzer/blame/wrappers.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/model/names.h"

namespace gradblame {
namespace {

enum class Framework : uint8_t { None, Lightning, Fabric, Trainer, Accelerate };

Framework framework_of(const Code& code, StackId stack) {
  if (code.has_file(stack, "/transformers/trainer.py")) return Framework::Trainer;
  if (code.has_file(stack, "/accelerate/accelerator.py")) return Framework::Accelerate;
  if (code.has_file(stack, "lightning/trainer/") || code.has_file(stack, "lightning/pytorch/trainer/"))
    return Framework::Lightning;
  if (code.has_file(stack, "fabric/strategies/")) return Framework::Fabric;
  return Framework::None;
}

std::string setting(const Process& process, StackId wrapped_at, std::string_view option, bool value) {
  const std::string argument = fmt::format("{}={}", option, value ? "True" : "False");
  switch (framework_of(process.code, wrapped_at)) {
    case Framework::Trainer:
      return fmt::format("TrainingArguments(ddp_{})", argument);
    case Framework::Accelerate:
      return fmt::format("Accelerator(kwargs_handlers=[DistributedDataParallelKwargs({})])", argument);
    case Framework::Lightning:
      if (option == "find_unused_parameters")
        return value ? "Trainer(strategy=\"ddp_find_unused_parameters_true\")" : "Trainer(strategy=\"ddp\")";
      return fmt::format("Trainer(strategy=DDPStrategy({}))", argument);
    case Framework::Fabric:
      return fmt::format("Fabric(strategy=DDPStrategy({}))", argument);
    case Framework::None:
      break;
  }
  return fmt::format("{} where the wrapper is built, {}", argument, process.site(wrapped_at).brief());
}

}  // namespace

const Wrap* wrap_of(const Process& process, uint32_t reducer) {
  const auto found = std::find_if(process.wraps.begin(), process.wraps.end(),
                                  [&](const Wrap& wrap) { return wrap.reducer == reducer; });
  return found == process.wraps.end() ? nullptr : &*found;
}

std::string find_unused_setting(const Process& process, StackId wrapped_at, bool value) {
  return setting(process, wrapped_at, "find_unused_parameters", value);
}

std::string broadcast_buffers_setting(const Process& process, StackId wrapped_at) {
  return setting(process, wrapped_at, "broadcast_buffers", false);
}

StackId call_into(const Process& process, StackId stack, ModuleId module) {
  module = unwrapped(process, module);
  StackId entry = 0;
  for (const Call& call : process.code.calls(stack)) {
    ModuleId ancestor = call.module;
    while (ancestor != 0 && ancestor != module) ancestor = process.module(ancestor).parent;
    if (ancestor != 0) entry = process.code.caller(call.stack);
  }
  return entry;
}

NodeId hidden_output(const ValueGraph& graph, const std::vector<NodeId>& losses, ModuleId wrapper,
                     const std::set<TensorId>& returned) {
  const Code& code = graph.process().code;
  std::vector<bool> open(graph.nodes().size());
  for (const NodeId loss : losses) open[loss] = true;
  for (auto id = static_cast<NodeId>(open.size()); id-- > 0;) {
    if (!open[id]) continue;
    if (graph.node(id).kind != Kind::BackwardBegin && code.has_module(graph.node(id).stack, wrapper)) return id;
    for (const ValueEdge& edge : graph.inputs(id)) {
      const bool through_sink = edge.from != kNone && graph.node(edge.from).function != kNone &&
                                graph.node(graph.node(edge.from).function).name == "_DDPSink";
      if (edge.from != kNone && graph.carries(id, edge) && !returned.contains(edge.tensor) && !through_sink)
        open[edge.from] = true;
    }
  }
  return kNone;
}

}  // namespace gradblame
