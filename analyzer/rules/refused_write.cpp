// Autograd refused an in-place op in forward: on a leaf, or on a view that it protects.
#include <fmt/core.h>

#include "analyzer/causes/inplace_layer.h"
#include "analyzer/graph/origins.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr int kMostViewsFollowed = 8;

void explain_written_leaf(const Process& process, TensorId tensor, Ordinal refused, Finding& finding) {
  std::optional<Switch> made_leaf;
  for (int views = 0; views < kMostViewsFollowed && process.meaning(tensor) == nullptr; ++views) {
    made_leaf = last_switch_of(process, tensor, refused);
    const Making making = made_leaf ? Making{} : making_of(process, tensor, refused);
    // A factory that is given requires_grad=True switches it on after its op.
    if (making.ordinal != 0 && !making.is_view() && !making.op.outputs[0].has(Operand::kRequiresGrad))
      made_leaf = {making.ordinal, making.op.stack, true};
    if (!making.is_view()) break;
    tensor = making.op.inputs[0].id;
  }
  const std::string under_no_grad =
      python_or_cpp(process, "do this under `with torch.no_grad():`", "do this under a torch::NoGradGuard");
  const Meaning* meaning = process.meaning(tensor);
  if (meaning != nullptr && !meaning->parameters.empty()) {
    finding.parameters = {process.parameters[meaning->parameters[0]].name};
    finding.message = fmt::format("{} is written with grad mode on", process.spoken(finding.parameters[0]));
    finding.cause.label = "This writes into the parameter";
    finding.fixes = {"if this sets or updates the weights, " + under_no_grad,
                     "if it is part of the forward, write to a .clone() of it"};
    return;
  }
  finding.message = "a leaf that requires grad is written in place";
  finding.fixes = {fmt::format("if gradients must pass through the write at {}, make it on a .clone() of the tensor",
                               finding.cause.site.brief()),
                   "if it updates the leaf itself, " + under_no_grad};
  if (!made_leaf || process.code.location(made_leaf->stack) == 0) return;
  const auto trained = process.loose_leaves.find(tensor);
  if (trained != process.loose_leaves.end()) {
    std::swap(finding.fixes[0], finding.fixes[1]);
    finding.story = {{Role::Made, "It is made to require grad here", process.site(made_leaf->stack)}};
    return;
  }
  finding.story = {{Role::Failed, "and this then writes into it", finding.cause.site}};
  finding.cause = {CauseKind::MadeLeaf, "This makes a leaf of it", process.site(made_leaf->stack)};
  if (process.code.call(process.code.location(made_leaf->stack)).origin == Origin::User)
    finding.fixes.insert(
        finding.fixes.begin(),
        "if it only collects results, do not let it require grad: it gets a history from what is written into it");
}

void explain_protected_view(const Process& process, TensorId tensor, Ordinal refused, StackId write, Finding& finding) {
  finding.message = "a view that autograd protects is written in place";
  finding.fixes = {"compute a new tensor here, or write to a .clone() of the view"};
  finding.cause.kind = CauseKind::ProtectedView;
  if (const Making making = making_of(process, tensor, refused); making.ordinal != 0) {
    const std::string_view op = short_op_name(process.trace.text(making.op.name));
    finding.story = {{Role::Made,
                      process.code.has_file(making.op.stack, "/utils/hooks.py")
                          ? "A full backward hook on the layer before hands on such a view, in this call"
                      : making.op.has(flag::kInFunction) ? "A custom Function returns such a view here"
                      : making.op.has(flag::kGradOff)
                          ? "The view is taken here, with grad mode off"
                          : fmt::format("`{}` returns several views here, and none may be written", op),
                      process.site(making.op.stack)}};
  }
  if (const ModuleId layer = inplace_layer(process.code, write); layer != 0) {
    finding.cause = blame_inplace_layer(process, CauseKind::ProtectedView, layer, write);
    finding.fixes = {build_out_of_place(process, layer)};
  }
}

}  // namespace

template <>
RuleResult check<FindingKind::RefusedWrite>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    const Failure* failure = process->fatal_failure();
    const bool is_leaf = failure != nullptr && tells_of(failure->message, TorchError::WrittenLeaf);
    if (!is_leaf && (failure == nullptr || !tells_of(failure->message, TorchError::ProtectedView))) continue;
    const Event op = process->trace.event_at(process->last_failed_op).value_or(Event{});
    const auto written =
        std::ranges::find_if(op.inputs, [](const Operand& each) { return each.has(Operand::kWritten); });
    const StackId write = written != op.inputs.end() ? op.stack : failure->stack;
    const TensorId tensor = written != op.inputs.end() ? written->id : op.inputs.empty() ? 0 : op.inputs[0].id;
    Finding finding{
        .kind = FindingKind::RefusedWrite,
        .context = "PyTorch refused, and stopped there.",
        .step = process->step_count + 1,
        .cause = {CauseKind::MadeLeaf,
                  written != op.inputs.end() ? "This writes into it" : "This uses it after its base was written",
                  process->site(write)},
        .focus = {.cause = process->last_failed_op}};
    is_leaf ? explain_written_leaf(*process, tensor, process->last_failed_op, finding)
            : explain_protected_view(*process, tensor, process->last_failed_op, write, finding);
    result.add(*process, std::move(finding), {.stop_by_step = kAnyStep});
  }
  return result;
}

}  // namespace gradblame
