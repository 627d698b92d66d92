// An FSDP unit was built, read or sent backward in a state that does not allow it, or backward left it unfinished.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "analyzer/causes/unit_history.h"
#include "analyzer/causes/wrappers.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/names.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string unit_label(const Process& process, uint32_t unit) {
  return fmt::format("the FSDP unit `{}`", process.module_label(process.units.at(unit).module));
}

Finding about(const Process& process, uint32_t unit, std::string_view predicate, Cause cause,
              std::vector<std::string> fixes) {
  return {.kind = FindingKind::FsdpState,
          .message = fmt::format("{} {}", unit_label(process, unit), predicate),
          .parameters = process.names(process.units.at(unit).parameters),
          .cause = std::move(cause),
          .fixes = std::move(fixes)};
}

std::optional<Finding> mixed_requires_grad(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || process.wraps.empty() || !tells_of(failure->message, TorchError::MixedRequiresGrad))
    return std::nullopt;
  const Wrap& wrap = process.wraps.back();
  if (wrap.frozen.empty()) return std::nullopt;
  const auto switches = process.switches_before(wrap.ordinal);
  const StackId frozen_at = switches.contains(wrap.frozen.back()) ? switches.at(wrap.frozen.back()).stack : wrap.stack;
  return Finding{
      .kind = FindingKind::FsdpState,
      .message = fmt::format("the FSDP unit `{}` would hold frozen and trainable parameters in one flat parameter",
                             process.module_label(wrap.module)),
      .context = "A flat parameter has one requires_grad, so FSDP refused to build it.",
      .parameters = process.names(wrap.parameters),
      .cause = {CauseKind::RequiresGradOff,
                fmt::format("This freezes {}",
                            listed(fold_names(process.names(wrap.frozen), process.names(wrap.parameters)))),
                process.site(frozen_at)},
      .story = {{Role::Failed, "and the unit is built here", process.site(wrap.stack)}},
      .fixes = {"give FSDP use_orig_params=True", "or wrap the frozen modules as units of their own"}};
}

uint32_t unit_holding(const Process& process, ParameterId id) {
  for (const auto& [number, unit] : process.units) {
    if (has_parameter(unit.parameters, id)) return number;
  }
  return 0;
}

// The op that raised the error read a weight that was not gathered.
std::optional<Finding> read_while_sharded(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || process.last_failed_op == 0) return std::nullopt;
  const ValueGraph graph(process,
                         process.backwards.size() < 2 ? 1 : process.backwards[process.backwards.size() - 2].begin,
                         process.last_failed_op);
  const NodeId failed = graph.node_at(process.last_failed_op);
  if (failed == kNone || process.code.line_key(graph.node(failed).stack) != process.code.line_key(failure->stack))
    return std::nullopt;
  std::vector<ValueEdge> read(graph.inputs(failed).begin(), graph.inputs(failed).end());
  for (const ValueEdge& edge : graph.inputs(failed)) {  // And one op back, for `weight.T`.
    if (edge.from != kNone && graph.inputs(edge.from).size() == 1)
      read.insert(read.end(), graph.inputs(edge.from).begin(), graph.inputs(edge.from).end());
  }
  const StackId stack = graph.node(failed).stack;
  for (const ValueEdge& edge : read) {
    const uint32_t unit = edge.parameter != kNone ? unit_holding(process, edge.parameter) : 0;
    if (unit == 0 || is_gathered(process, unit, process.last_failed_op)) continue;
    const StackId entry = call_into(process, stack, process.units.at(unit).module);
    const bool is_fsdp2 = process.units.at(unit).kind == "FSDP2";
    Finding finding =
        entry != 0
            ? about(process, unit, "was run without FSDP's forward, so its weights were still sharded",
                    {CauseKind::WrapperBypassed, "This calls into the module past FSDP", process.site(entry)},
                    {is_fsdp2 ? "call the module itself, or register this method with register_fsdp_forward_method"
                              : "call the FSDP wrapper itself; for inference, wrap the call in "
                                "FSDP.summon_full_params(model, writeback=False)"})
            : about(process, unit,
                    fmt::format("had `{}` read outside its forward, where it is only a shard",
                                process.parameters[edge.parameter].name),
                    {CauseKind::UsedOutsideForward, "It is read here", process.site(stack)},
                    {"call the module that owns it, or move this computation into that module's forward",
                     "or do not shard that module as a unit of its own"});
    if (entry == 0) finding.parameters = {process.parameters[edge.parameter].name};
    finding.step = process.step_count + 1;
    finding.context =
        fmt::format("`{}` failed with \"{}\".", graph.node(failed).name, first_sentence(failure->message));
    finding.trails = {{"should be", {"SHARDED", "FORWARD", "UNSHARDED", "read"}}, {"was", {"SHARDED", "read"}, 0}};
    return finding;
  }
  return std::nullopt;
}

// The unit that runs first makes itself the root, and the real root then refuses to start.
std::optional<Finding> inner_unit_ran_first(const Process& process) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr || !tells_of(failure->message, TorchError::SecondRoot)) return std::nullopt;
  const std::optional<Event> first = first_unit_activity(process);
  if (!first) return std::nullopt;
  const StackId entry = call_into(process, first->stack, process.units.rbegin()->second.module);
  const bool is_fsdp2 = process.units.at(first->subject).kind == "FSDP2";
  Finding finding =
      about(process, first->subject, "ran before the root unit ever had, and so took itself for the root",
            {CauseKind::WrapperBypassed, "This reaches the inner unit past the root",
             process.site(entry != 0 ? entry : first->stack)},
            {is_fsdp2 ? "do this inside the root's forward, or in a method registered with register_fsdp_forward_method"
                      : "do this inside the root's forward",
             "or call the root once before this line"});
  finding.context = fmt::format("The root then failed with \"{}\".", first_sentence(failure->message));
  finding.story = {{Role::Failed, "The root is called here", process.site(failure->stack)}};
  finding.trails = {{"should be", {"root: FORWARD", "unit: FORWARD"}}, {"was", {"unit: FORWARD", "root: error"}, 0}};
  return finding;
}

// Finds what put one backward wrong, from the states that the units went through.
class BackwardExaminer {
 public:
  BackwardExaminer(const Process& process, size_t index)
      : process_(process),
        index_(index),
        backward_(process.backwards[index]),
        graph_(ValueGraph::leading_to(process, index)),
        history_(unit_history(process, graph_.forward_start(index), backward_)) {}

  std::optional<Finding> examine() const {
    for (const auto find :
         {&BackwardExaminer::inside_forward, &BackwardExaminer::late_freeze, &BackwardExaminer::overwritten_output,
          &BackwardExaminer::hidden, &BackwardExaminer::second_backward}) {
      if (std::optional<Finding> finding = (this->*find)()) return finding;
    }
    return std::nullopt;
  }

 private:
  Finding tell(uint32_t unit, std::string_view predicate, Cause cause, std::vector<std::string> fixes) const {
    Finding finding = about(process_, unit, predicate, std::move(cause), std::move(fixes));
    finding.step = backward_.step;
    finding.focus.backward = index_;
    finding.context = backward_.failed()
                          ? fmt::format("The backward at {} failed with \"{}\".",
                                        process_.site(backward_.stack).brief(), first_sentence(backward_.error))
                          : "Nothing is raised, but FSDP never finishes the backward, so gradients pile up from step "
                            "to step in spite of zero_grad.";
    finding.trails = {expected_states(process_.units.at(unit)), actual_states(history_.at(unit), backward_.failed())};
    return finding;
  }

  std::optional<Finding> inside_forward() const {
    for (const auto& [unit, history] : history_) {
      if (!history.in_forward_at_backward) continue;
      const bool in_lightning = process_.code.has_file(backward_.stack, "lightning/");
      return tell(
          unit, "was still in its forward when backward started",
          {CauseKind::BackwardInsideForward, "This backward runs inside the forward", process_.site(backward_.stack)},
          {in_lightning ? "return the loss from training_step, which Lightning runs as FSDP's forward: use "
                          "automatic optimization, or call manual_backward in on_train_batch_end"
                        : "return the loss from forward, and call backward outside it"});
    }
    return std::nullopt;
  }

  std::optional<Finding> late_freeze() const {
    if (!tells_of(backward_.error, TorchError::RequiresGradChanged)) return std::nullopt;
    const auto switches = process_.switches_before(backward_.begin);
    for (const auto& [unit, history] : history_) {
      for (const ParameterId id : process_.units.at(unit).parameters) {
        const auto change = switches.find(id);
        if (change == switches.end() || history.returned_at == 0 || change->second.ordinal < history.returned_at)
          continue;
        const auto at_forward = process_.switches_before(history.returned_at);
        if (change->second.trainable == (!at_forward.contains(id) || at_forward.at(id).trainable)) continue;
        return tell(
            unit,
            fmt::format("was {} between its forward and its backward", change->second.trainable ? "thawed" : "frozen"),
            {CauseKind::RequiresGradOff, "This changes requires_grad after the forward chose FSDP's hooks",
             process_.site(change->second.stack)},
            {"change requires_grad (or toggle the optimizer) before the forward, and leave it until backward has "
             "ended"});
      }
    }
    return std::nullopt;
  }

  std::optional<Finding> overwritten_output() const {
    for (const auto& [unit, history] : history_) {
      for (NodeId id = 0; !history.began_backward && id < graph_.nodes().size(); ++id) {
        for (const ValueEdge& edge : graph_.inputs(id)) {
          if (!edge.written() || !history.returned.contains(edge.tensor) ||
              graph_.node(id).ordinal < history.first_returned_at)
            continue;
          Finding finding =
              tell(unit, "was not gathered for backward, because the hook on its output was lost",
                   {CauseKind::InplaceOp,
                    fmt::format("`{}` writes to the unit's output, which is a view, and autograd drops its hooks",
                                graph_.node(id).name),
                    process_.site(graph_.node(id).stack)},
                   {"use the out-of-place form, as in `x = x + y`", "or return a .clone() from the unit's forward"});
          finding.focus.cause = graph_.node(id).ordinal;
          return finding;
        }
      }
    }
    return std::nullopt;
  }

  // Outer units are numbered last, and theirs is the output that the user must return.
  std::optional<Finding> hidden() const {
    for (auto entry = history_.rbegin(); entry != history_.rend(); ++entry) {
      const auto& [unit, history] = *entry;
      if (history.began_backward || history.returned_at == 0) continue;
      const NodeId made =
          hidden_output(graph_, graph_.losses(backward_), process_.units.at(unit).module, history.returned);
      if (made == kNone) continue;
      const bool in_lightning = process_.code.has_file(graph_.node(made).stack, "lightning/");
      Finding finding =
          tell(unit, "was not ready for backward, which came in through a tensor that its forward did not return",
               {CauseKind::OutputHidden,
                "This tensor is kept and not returned, and FSDP arms backward only on returned tensors",
                process_.site(graph_.node(made).stack)},
               {fmt::format("also return this very tensor from {}; keeping it as well is fine",
                            in_lightning ? "training_step" : "forward")});
      if (process_.optimizers.size() > 1)
        finding.remarks = {"Unused parameters and switching between the optimizers play no part in this."};
      finding.focus.cause = graph_.node(made).ordinal;
      return finding;
    }
    return std::nullopt;
  }

  std::optional<Finding> second_backward() const {
    if (index_ == 0 || !backward_.failed() || tells_of(backward_.error, TorchError::GraphFreed) ||
        tells_of(backward_.error, TorchError::Overwritten))
      return std::nullopt;
    const Backward& earlier = process_.backwards[index_ - 1];
    for (const auto& [unit, history] : history_) {
      if (history.returned_at == 0 || history.returned_at > earlier.begin || process_.units.at(unit).parameters.empty())
        continue;
      return tell(
          unit, "had already finished a backward since its last forward",
          {CauseKind::EarlierBackward,
           "This backward made FSDP free the gathered weights, and forget that another forward still needs them",
           process_.site(earlier.stack)},
          {"add the losses and call backward once", "or follow each forward with its own backward"});
    }
    return std::nullopt;
  }

  const Process& process_;
  size_t index_;
  const Backward& backward_;
  ValueGraph graph_;
  std::map<uint32_t, UnitHistory> history_;
};

bool is_for_another_rule(const Backward& backward) {
  return tells_of(backward.error, TorchError::Overwritten) || tells_of(backward.error, TorchError::NoGradFn) ||
         is_about_a_peer(backward.error);
}

std::vector<Finding> examine(const Process& process) {
  std::optional<Finding> finding = mixed_requires_grad(process);
  if (!finding && !process.units.empty()) {
    const std::optional<size_t> suspect = first_unsettled_backward(process);
    if (suspect && !is_for_another_rule(process.backwards[*suspect]))
      finding = BackwardExaminer(process, *suspect).examine();
    if (!finding) finding = read_while_sharded(process);
    if (!finding) finding = inner_unit_ran_first(process);
  }
  return finding ? std::vector{*finding} : std::vector<Finding>();
}

}  // namespace

template <>
RuleResult check<FindingKind::FsdpState>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result;
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    const std::string likeness =
        fmt::format("{} {} {}", process->backward_count, process->collectives.size(), process->failures.size());
    for (Finding& finding : explanations.get(likeness, [&] { return examine(*process); }))
      result.add(*process, std::move(finding));
  }
  return result;
}

}  // namespace gradblame
