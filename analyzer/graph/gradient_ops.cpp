#include "analyzer/graph/gradient_ops.h"

#include "analyzer/graph/value_graph.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {

std::vector<GradientOp> gradient_ops(const Process& process, Ordinal first, Ordinal last,
                                     const std::function<bool(StackId)>& also) {
  std::vector<GradientOp> found;
  std::unordered_map<TensorId, ParameterList> aliases;
  process.trace.visit(first, last, [&](Ordinal ordinal, const Event& event) {
    if (event.kind != Kind::Op || event.has(flag::kInBackward)) return;
    GradientOp op{ordinal, short_op_name(process.trace.text(event.name)), event.stack};
    for (const Operand& input : event.inputs) {
      const Meaning* meaning = input.has(Operand::kLasting) ? process.meaning(input.id) : nullptr;
      const auto alias = aliases.find(input.id);
      const ParameterList* owners = meaning != nullptr && input.has(Operand::kGradient) ? &meaning->parameters
                                    : alias != aliases.end()                            ? &alias->second
                                                                                        : nullptr;
      op.has_operands = op.has_operands || input.has(Operand::kFloating);
      if (owners == nullptr) {
        op.zeroes_other |= input.has(Operand::kWritten) && meaning == nullptr && ops::has(op.name, ops::Zeroes);
        continue;
      }
      (input.has(Operand::kWritten) ? op.written : op.read).insert(owners->begin(), owners->end());
      if (&input == event.inputs.data() && !event.outputs.empty() && event.outputs[0].has(Operand::kAlias) &&
          event.outputs[0].id != input.id)
        aliases[event.outputs[0].id] = *owners;
    }
    if (!op.read.empty() || !op.written.empty() || op.zeroes_other || (also && also(event.stack)))
      found.push_back(std::move(op));
  });
  return found;
}

ParameterList never_reset(const Process& process, Ordinal first, Ordinal last, ParameterList parameters) {
  std::set<ParameterId> reset;
  for (const GradientOp& op : gradient_ops(process, first, last)) {
    if (op.zeroes_other && !is_in_forward(process.code, op.stack)) return {};
    if (!is_clipping(process.code, op.stack) && !ops::has(op.name, ops::Unscales))
      reset.insert(op.written.begin(), op.written.end());
  }
  std::erase_if(parameters, [&](ParameterId id) { return reset.contains(id); });
  return parameters;
}

bool is_clipping(const Code& code, StackId stack) { return code.is_inside(stack, FrameRole::Clipping); }

}  // namespace gradblame
