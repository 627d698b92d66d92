#include "analyzer/advice/value_edits.h"

#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

// The smallest normal number, so that only zero and what has underflowed is raised to it.
std::string clamp_to_tiny(const EditSite& site, uint16_t classes) {
  const bool is_half = (classes & Operand::kHalf) != 0;
  if (site.name_of_torch({api::kTorch}).empty()) return is_half ? "{}.clamp_min(6.2e-5)" : "{}.clamp_min(1.2e-38)";
  return is_half ? "{}.clamp_min(torch.finfo(torch.float16).tiny)" : "{}.clamp_min(torch.finfo(torch.float32).tiny)";
}

// The divisor is then computed twice.
bool can_be_repeated(const syntax::Expression& code) {
  return std::ranges::all_of(code.calls,
                             [](const syntax::Invocation& call) { return is_one_of(call.function, api::kRepeatable); });
}

}  // namespace

std::optional<Edit> guard_op(const Process& process, const Finding& finding, const Event& op, const EditSite& site) {
  const syntax::Rewriter& code = site.code();
  const std::string_view name = short_op_name(process.trace.text(op.name));
  const bool is_called_here = site.statement().value.call({name}) != nullptr;
  const uint16_t classes = finding.focus.classes;
  const bool is_at_zero = ops::has(name, ops::SquareRoot)
                              ? finding.cause.kind == CauseKind::BackwardOp && !finding.remarks.empty()
                              : ops::has(name, ops::Logarithm) && (classes & Operand::kNonFinite) == Operand::kInf;
  if (is_at_zero && is_called_here) {
    if (const syntax::Changes fused =
            ops::has(name, ops::NaturalLogarithm) ? code.fuse_log_softmax() : syntax::Changes();
        !fused.empty())
      return site.edit(fused, "the fused op rounds in another way");
    return site.edit(code.wrap_operand(clamp_to_tiny(site, classes)),
                     "an operand of zero then passes no gradient, and a negative one goes unnoticed");
  }
  if (ops::has(name, ops::Rounds) && is_called_here) {
    return site.edit(code.wrap_call("{0}.detach() + ({x} - {x}.detach())"),
                     "the values stay, but the gradient passes as if the op were not there");
  }
  const bool divides = ops::has(name, ops::Quotient) && !ops::is_in_place(name) && op.inputs.size() == 2;
  if (divides && finding.cause.kind == CauseKind::ForwardOp && can_be_repeated(site.statement().value))
    return site.edit(code.wrap_divisor("({0} + ({0} == 0))"),
                     "where the divisor is zero, the result is then the dividend");
  return std::nullopt;
}

}  // namespace gradblame
