#include "analyzer/advice/faults/refused_write.h"

#include <fmt/core.h>

#include "analyzer/advice/faults/inplace_modification.h"
#include "analyzer/causes/inplace_layer.h"
#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string do_under_no_grad(const Process& process) {
  return python_or_cpp(process, "do this under `with torch.no_grad():`", "do this under a torch::NoGradGuard");
}

void describe_target(const Process& process, StackId, const RefusedWriteFault::OnParameter& parameter,
                     Finding& finding) {
  finding.parameters = {process.parameters[parameter.id].name};
  finding.message = fmt::format("{} is written with grad mode on", process.spoken(finding.parameters[0]));
  finding.cause.label = "This writes into the parameter";
  finding.fixes = {"if this sets or updates the weights, " + do_under_no_grad(process),
                   "if it is part of the forward, write to a .clone() of it"};
}

void describe_target(const Process& process, StackId write, const RefusedWriteFault::OnLeaf& leaf, Finding& finding) {
  const Site written = process.site(write), made = process.site(leaf.made_leaf_at);
  const std::string clone = "if gradients must pass through the write, make it on a .clone() of the tensor";
  const std::string update = "if it updates the leaf itself, " + do_under_no_grad(process);
  finding.message = "a leaf that requires grad is written in place";
  if (leaf.made_leaf_at == 0) {
    finding.fixes = {clone, update};
  } else if (leaf.gets_gradients) {
    finding.story = {{Role::Made, "It is made to require grad here", made}};
    finding.fixes = {update, clone};
  } else if (!leaf.is_blank) {
    finding.story = {{Role::Made, "It was computed without a graph, and is made to require grad here", made}};
    const Event op = process.event_at(finding.focus.cause);
    finding.fixes = {out_of_place_form(process, write, short_op_name(process.trace.text(op.name))),
                     "or write to a .clone() of the tensor"};
  } else {
    finding.cause = {CauseKind::MadeLeaf, "This makes a leaf of it", made};
    finding.story = {{Role::Failed, "and this then writes into it", written}};
    if (process.code.own_call(leaf.made_leaf_at).origin == Origin::User)
      finding.fixes = {
          "if it only collects results, do not let it require grad: it gets a history from what is written into it"};
    finding.fixes.insert(finding.fixes.end(), {clone, update});
  }
}

std::string view_source_label(const Process& process, const RefusedWriteFault::OnView& view) {
  using enum RefusedWriteFault::OnView::Source;
  switch (view.source) {
    case BackwardHook:
      return "A full backward hook on the layer before hands on such a view, in this call";
    case Function:
      return "A custom Function returns such a view here";
    case GradModeOff:
      return "The view is taken here, with grad mode off";
    case Unknown:
      return "The view is taken here";
    case SeveralViews:
      break;
  }
  return fmt::format("`{}` returns several views here, and none may be written",
                     short_op_name(process.trace.text(view.making.op.name)));
}

void describe_target(const Process& process, StackId write, const RefusedWriteFault::OnView& view, Finding& finding) {
  finding.message = "a view that autograd protects is written in place";
  if (view.making.ordinal != 0)
    finding.story = {{Role::Made, view_source_label(process, view), process.site(view.making.op.stack)}};
  if (view.inplace_layer != 0) {
    finding.cause = blame_inplace_layer(process, CauseKind::ProtectedView, view.inplace_layer, write);
    finding.fixes = {build_out_of_place(process, view.inplace_layer)};
  } else {
    finding.cause.kind = CauseKind::ProtectedView;
    finding.fixes = {"compute a new tensor here, or write to a .clone() of the view"};
  }
}

}  // namespace

Finding describe(const Process& process, const RefusedWriteFault& fault) {
  Finding finding{.kind = FindingKind::RefusedWrite,
                  .context = "PyTorch refused, and stopped there.",
                  .step = process.step_count + 1,
                  .cause = {CauseKind::MadeLeaf,
                            fault.op_writes ? "This writes into it" : "This uses it after its base was written",
                            process.site(fault.stack)},
                  .focus = {.cause = fault.op}};
  std::visit([&](const auto& target) { describe_target(process, fault.stack, target, finding); }, fault.target);
  return finding;
}

}  // namespace gradblame
