// DDP was told twice in one backward that a parameter was ready.
#include <fmt/core.h>

#include <algorithm>

#include "analyzer/causes/wrappers.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// One gradient's arrival: in which backward, and inside which op's nested backward, if any.
struct Arrival {
  StackId backward = 0;
  Ordinal nested_in = 0;
};

std::vector<Arrival> arrivals_of(const Process& process, const Reduction& reduction, const Backward& failed,
                                 ParameterId id) {
  std::vector<Arrival> arrivals, open;
  process.trace.visit(reduction.armed, failed.end, [&](Ordinal ordinal, const Event& event) {
    if (event.kind == Kind::BackwardBegin)
      open.push_back({event.stack, event.value != 0 && event.value < ordinal ? ordinal - event.value : 0});
    if (event.kind == Kind::BackwardEnd && !open.empty()) open.pop_back();
    if (event.kind == Kind::Gradient && !open.empty() && !event.inputs.empty() &&
        event.inputs[0].id == process.parameters[id].tensor)
      arrivals.push_back(open.back());
  });
  return arrivals;
}

void blame_checkpoint(const Process& process, const std::vector<Arrival>& arrivals, Finding& finding) {
  const auto nested =
      std::find_if(arrivals.rbegin(), arrivals.rend(), [](const Arrival& each) { return each.nested_in != 0; });
  finding.cause = {
      CauseKind::ReentrantCheckpoint,
      say(process, "This reentrant checkpoint runs a backward of its own, which reports the parameters in it to {ddp}"),
      process.site_of(nested->nested_in)};
  finding.focus.cause = nested->nested_in;
  if (arrivals.size() == 1)
    finding.remarks = {
        "find_unused_parameters cannot see into a reentrant checkpoint, so it had already written them off as unused."};
  for (size_t index = 0; arrivals.size() > 1 && index < 2; ++index) {
    const Arrival& arrival = arrivals[index == 0 ? 0 : arrivals.size() - 1];
    const std::string label = fmt::format(
        "The {} gradient came from {}", index == 0 ? "first" : "second",
        arrival.nested_in != 0 ? "the checkpoint called here" : "a use outside any checkpoint, in this backward");
    finding.story.push_back(
        {Role::Arrival, label,
         arrival.nested_in != 0 ? process.site_of(arrival.nested_in) : process.site(arrival.backward)});
  }
  const bool in_transformers = std::any_of(finding.cause.site.stack.begin(), finding.cause.site.stack.end(),
                                           [](const Frame& frame) { return frame.file.starts_with("transformers/"); });
  if (process.code.native() != nullptr) return;
  finding.fixes = {in_transformers ? "pass gradient_checkpointing_kwargs={\"use_reentrant\": False}"
                                   : "pass use_reentrant=False to checkpoint"};
}

// DDP took the parameter for unused, because no output of the forward leads to it, and then its gradient came.
void blame_search(const Process& process, const Reduction& reduction, size_t backward, ParameterId id,
                  Finding& finding) {
  const Wrap* wrap = wrap_of(process, reduction.reducer);
  const ValueGraph graph = ValueGraph::leading_to(process, backward);
  const StackId read = first_read(graph, backward, id);
  finding.remarks = {
      "find_unused_parameters looks from the tensors that forward returns. It found no way to this parameter and "
      "marked it ready as unused; then its gradient came."};
  if (wrap == nullptr || !process.code.has_module(read, wrap->wrapper)) {
    const StackId entry = wrap != nullptr ? call_into(process, read, wrap->module) : 0;
    finding.cause = {CauseKind::UsedOutsideForward, say(process, "It is used here, outside the {wrapper}'s forward"),
                     process.site(entry != 0 ? entry : read)};
    finding.fixes = {say(process, "move this into the model's forward, so that it runs through the {wrapper}"),
                     "or turn find_unused_parameters off, if every parameter is used in every step"};
    return;
  }
  const NodeId hidden = hidden_output(graph, graph.losses(process.backwards[backward]), wrap->wrapper, {});
  if (hidden == kNone) return;
  finding.cause = {CauseKind::OutputHidden,
                   say(process, "This tensor leaves the forward in a way that {ddp} cannot see"),
                   process.site(graph.node(hidden).stack)};
  finding.focus.cause = graph.node(hidden).ordinal;
  finding.fixes = {"return it from forward, by itself or in a tuple, list or dict"};
}

Finding explain(const Process& process, const Reduction& reduction, size_t index) {
  const Backward& failed = process.backwards[index];
  const ParameterId id = process.list(reduction.marked).back();
  const std::vector<Arrival> arrivals = arrivals_of(process, reduction, failed, id);
  Finding finding{
      .kind = FindingKind::MarkedReadyTwice,
      .message = say(process, "was reported to {ddp} as ready twice"),
      .context = say(process, "{Ddp} stopped the backward at {0} with \"Expected to mark a variable ready only once\".",
                     {process.site(failed.stack).brief()}),
      .parameters = {process.parameters[id].name},
      .step = failed.step,
      .cause = {.label = "Why there were two reports was not seen"},
      .fixes = {python_or_cpp(process, "if the graph is the same in every step, give DDP static_graph=True",
                              "if the graph is the same in every step, call set_static_graph() on the reducer")},
      .focus = {.backward = index}};
  if (std::any_of(arrivals.begin(), arrivals.end(), [](const Arrival& each) { return each.nested_in != 0; })) {
    blame_checkpoint(process, arrivals, finding);
  } else if (arrivals.size() > 1) {
    finding.cause = {CauseKind::EarlierBackward, "This earlier backward of the same forward had already reported it",
                     process.site(arrivals[0].backward)};
    finding.story = {{Role::Arrival, "The second gradient came from this backward", process.site(failed.stack)}};
    finding.fixes = {"add the losses and call backward once", say(process, "or {arm} for each backward")};
  } else {
    blame_search(process, reduction, index, id, finding);
  }
  return finding;
}

}  // namespace

template <>
RuleResult check<FindingKind::MarkedReadyTwice>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    for (const Reduction& reduction : process->reductions) {
      if (reduction.marked == 0 || reduction.last_backward == kNone) continue;
      const Backward& backward = process->backwards[reduction.last_backward];
      if (!tells_of(backward.error, TorchError::ReadyTwice)) continue;
      const auto tell = [&] { return std::vector{explain(*process, reduction, reduction.last_backward)}; };
      result.add_about_parameters(*process, explanations.get(likeness_of(*process, backward, {}), tell)[0]);
      break;
    }
  }
  return result;
}

}  // namespace gradblame
