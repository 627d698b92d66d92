#include "analyzer/advice/gradient_users.h"

#include <set>

namespace gradblame {

std::vector<GradientUse> gradient_uses(const Process& process, Ordinal first, Ordinal last,
                                       const ParameterList& parameters) {
  const std::set<ParameterId> wanted(parameters.begin(), parameters.end());
  std::set<TensorId> views;
  const auto is_wanted = [&](const Operand& input) {
    const Meaning* meaning = input.has(Operand::kGradient) ? process.meaning(input.id) : nullptr;
    return meaning != nullptr
               ? std::ranges::any_of(meaning->parameters, [&](ParameterId id) { return wanted.contains(id); })
               : views.contains(input.id);
  };
  std::vector<GradientUse> found;
  process.trace.visit(first, last, [&](Ordinal, const Event& event) {
    if (event.kind != Kind::Op || event.has(flag::kInBackward) || std::ranges::none_of(event.inputs, is_wanted)) return;
    found.push_back({process.trace.text(event.name), event.stack});
    const bool is_view =
        !event.outputs.empty() && event.outputs[0].has(Operand::kAlias) && event.outputs[0].id != event.inputs[0].id;
    if (is_view && is_wanted(event.inputs[0])) views.insert(event.outputs[0].id);
  });
  return found;
}

}  // namespace gradblame
