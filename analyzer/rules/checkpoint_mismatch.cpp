// A checkpoint's recomputation differs from its forward, whether or not PyTorch noticed.
#include <fmt/core.h>

#include <set>

#include "analyzer/advice/findings.h"
#include "analyzer/graph/value_graph.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// The outermost frame of torch's checkpoint() in a stack; 0 if there is none.
StackId checkpoint_in(const Code& code, StackId stack) {
  StackId found = 0;
  for (const Call& call : code.calls(stack)) {
    if (call.file.ends_with("/torch/utils/checkpoint.py")) found = call.stack;
  }
  return found;
}

bool has_checkpoints(const Process& process) {
  for (trace::FrameId id = 1; id < process.trace.frame_count(); ++id) {
    if (process.trace.text(process.trace.frame(id).file).ends_with("/torch/utils/checkpoint.py")) return true;
  }
  return false;
}

// The parameters that each call of checkpoint() read.
class Regions {
 public:
  // `recomputed` holds one op of each call that backward ran again.
  Regions(const ValueGraph& graph, const std::set<Ordinal>& recomputed)
      : graph_(graph), region_of_(graph.nodes().size(), kNone) {
    const Code& code = graph.process().code;
    std::unordered_map<StackId, StackId> calls;
    std::vector<NodeId> run;
    StackId previous = 0;
    for (NodeId id = 0; id < graph.nodes().size(); ++id) {
      const auto [call, is_new] = calls.try_emplace(graph.node(id).stack);
      if (is_new) call->second = code.location(checkpoint_in(code, call->first));
      const bool follows_reentrant =
          id > 0 && graph.node(id - 1).function == kNone && is_reentrant_checkpoint(graph.node(id - 1));
      if (std::exchange(previous, call->second) != call->second || follows_reentrant)
        add_run(std::exchange(run, {}), recomputed);
      if (call->second != 0) run.push_back(id);
    }
    add_run(run, recomputed);
  }

  // Null if the op is in none.
  const std::set<ParameterId>* reads_around(Ordinal op) const {
    const NodeId id = graph_.node_at(op);
    return id == kNone || region_of_[id] == kNone ? nullptr : &reads_[region_of_[id]];
  }

 private:
  // Nothing marks where one call of a loop ends. It has ended by the last time that the run's first op recurs before
  // the next call's recomputed op, and each call is also granted what the earlier ones read.
  void add_run(const std::vector<NodeId>& run, const std::set<Ordinal>& recomputed) {
    if (run.empty()) return;
    const Code& code = graph_.process().code;
    const ValueNode& first = graph_.node(run[0]);
    const std::string first_line = code.line_key(first.stack);
    std::set<NodeId> starts;
    bool has_recomputed = false;
    for (NodeId start = kNone; const NodeId id : run) {
      if (has_recomputed && graph_.node(id).name == first.name && code.line_key(graph_.node(id).stack) == first_line)
        start = id;
      if (!recomputed.contains(graph_.node(id).ordinal)) continue;
      starts.insert(std::exchange(start, kNone));
      has_recomputed = true;
    }
    reads_.emplace_back();
    for (const NodeId id : run) {
      if (starts.contains(id)) reads_.push_back(reads_.back());
      region_of_[id] = static_cast<uint32_t>(reads_.size() - 1);
      for (const ValueEdge& edge : graph_.inputs(id)) reads_.back().insert(edge.parameter);
    }
  }

  const ValueGraph& graph_;
  std::vector<uint32_t> region_of_;
  std::vector<std::set<ParameterId>> reads_;
};

struct Recomputation {
  Ordinal forward_op = 0;
  ParameterList read{};
};

// A reentrant checkpoint's ops are recorded one by one, and are followed by a backward of its own.
std::vector<Recomputation> recomputations_in(const Process& process, const Backward& backward) {
  std::vector<Recomputation> found;
  ParameterList read;
  process.trace.visit(backward.begin + 1, backward.end, [&](Ordinal ordinal, const Event& event) {
    if (event.kind == Kind::Recomputed || event.kind == Kind::Gradient || event.kind == Kind::BackwardEnd) read.clear();
    for (const Operand& input : event.inputs) {
      const bool is_read = event.kind == Kind::Recomputed || (event.kind == Kind::Op && !event.has(flag::kGradOff));
      const Meaning* meaning = is_read && input.has(Operand::kRequiresGrad) && !input.has(Operand::kGradient)
                                   ? process.meaning(input.id)
                                   : nullptr;
      if (meaning != nullptr && meaning->role == Meaning::Role::Itself &&
          (event.kind != Kind::Op || checkpoint_in(process.code, event.stack) != 0))
        read.push_back(meaning->parameters[0]);
    }
    if ((event.kind == Kind::Recomputed || event.kind == Kind::BackwardBegin) && event.value != 0 &&
        event.value < ordinal)
      found.push_back({ordinal - event.value, std::exchange(read, {})});
  });
  return found;
}

Finding about_checkpoint(const Process& process, size_t backward, Ordinal forward_op) {
  const StackId op = process.trace.event_at(forward_op).value_or(Event{}).stack;
  const Site call = process.site(checkpoint_in(process.code, op));
  return {.kind = FindingKind::CheckpointMismatch,
          .message = "a checkpoint's recomputation differs from its forward",
          .step = process.backwards[backward].step,
          .cause = {call.location() != nullptr ? CauseKind::StateChanged : CauseKind::Unknown,
                    "Backward runs this code again, and it then reads state that has changed since", call},
          .fixes = {"pass what the code depends on as an argument of the checkpoint, or leave that state as it is "
                    "until after backward"},
          .focus = {.backward = backward, .cause = forward_op}};
}

Finding explain_refusal(const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  Finding finding = about_checkpoint(process, index, backward.failed_op);
  finding.context = "PyTorch stopped with a CheckpointError.";
  const ValueGraph graph(process, backward.failed_op, backward.begin);
  const auto evaluation = std::ranges::find_if(graph.nodes(), [&](const ValueNode& node) {
    return node.barrier == Barrier::GradOff && is_in_forward(process.code, node.stack) &&
           checkpoint_in(process.code, node.grad_off_at) == 0;
  });
  if (evaluation != graph.nodes().end()) {
    finding.story = {
        {Role::Taken, "Between the two, the model runs without gradients here", process.site(evaluation->grad_off_at)}};
    finding.fixes.insert(finding.fixes.begin(), "if that pass calls eval(), call train() again before backward");
  } else if (tells_of(backward.error, TorchError::RecomputedShapes)) {
    finding.fixes.insert(finding.fixes.begin(),
                         "if the code appends to a cache, switch that off while training, as with use_cache=False");
  }
  return finding;
}

std::optional<Finding> find_other_reads(const Job& job, const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  const std::vector<Recomputation> recomputations = recomputations_in(process, backward);
  if (recomputations.empty()) return std::nullopt;
  const Ordinal earliest = std::ranges::min(recomputations, {}, &Recomputation::forward_op).forward_op;
  size_t before = index;
  while (before > 0 && process.backwards[before - 1].end > earliest) --before;
  const ValueGraph graph(process, before > 0 ? process.backwards[before - 1].end : 1, backward.begin);
  std::set<Ordinal> recomputed;
  for (const Recomputation& each : recomputations) recomputed.insert(each.forward_op);
  const Regions regions(graph, recomputed);
  std::set<const void*> seen;
  for (auto [forward_op, read] : recomputations) {
    const std::set<ParameterId>* original = regions.reads_around(forward_op);
    std::erase_if(read, [&](ParameterId id) { return original == nullptr || original->contains(id); });
    if (read.empty()) continue;
    Finding finding = about_checkpoint(process, index, forward_op);
    std::ranges::sort(read);
    read.erase(std::unique(read.begin(), read.end()), read.end());
    finding.parameters = process.names(read);
    finding.context = fmt::format(
        "It reads {}, which the forward did not. The shapes agree, so nothing is raised, and the gradients are wrong.",
        subject_of(job, finding.parameters));
    finding.only_changes_values = true;
    for (const ValueNode& node : graph.nodes()) {
      const std::set<ParameterId>* in_region = regions.reads_around(node.ordinal);
      if (in_region == nullptr || !seen.insert(in_region).second) continue;
      for (const ParameterId id : *in_region) {
        if (id != kNone) finding.accounts_for.push_back(process.parameters[id].name);
      }
    }
    return finding;
  }
  return std::nullopt;
}

}  // namespace

template <>
RuleResult check<FindingKind::CheckpointMismatch>(const Job& job) {
  RuleResult result;
  constexpr size_t kMostCompared = 4;
  for (const auto& process : job.processes) {
    if (!process->backwards.empty() && tells_of(process->backwards.back().error, TorchError::RecomputedOtherwise))
      result.add(*process, explain_refusal(*process, process->backwards.size() - 1));
  }
  const Process& process = *job.processes[0];
  if (!has_checkpoints(process)) return result;
  std::set<std::pair<StackId, Ordinal>> kinds;
  for (size_t index = 0; index < process.backwards.size(); ++index) {
    const Backward& backward = process.backwards[index];
    if (!backward.completed() || !backward.has_ops() || backward.end - backward.begin > kLongestForwardSearched ||
        !kinds.emplace(backward.stack, backward.end - backward.begin).second)
      continue;
    if (!result.is_within(kinds.size(), kMostCompared, "what checkpoints read again, in kinds of backward")) break;
    if (std::optional<Finding> finding = find_other_reads(job, process, index)) {
      result.add(process, std::move(*finding));
      return result;
    }
  }
  return result;
}

}  // namespace gradblame
