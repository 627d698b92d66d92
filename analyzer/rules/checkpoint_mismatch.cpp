// A checkpoint's recomputation differs from its forward, whether or not PyTorch noticed.
#include "analyzer/advice/faults/checkpoint_mismatch.h"

#include <set>
#include <utility>

#include "analyzer/graph/value_graph.h"
#include "analyzer/lore/errors.h"
#include "analyzer/rules/rule.h"

namespace gradblame {
namespace {

// The outermost frame of torch's checkpoint() in a stack; 0 if there is none.
StackId checkpoint_in(const Code& code, StackId stack) {
  StackId found = 0;
  for (const Call& call : code.calls(stack)) {
    if (call.is(FrameRole::Checkpoint)) found = call.stack;
  }
  return found;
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

  ParameterList all_reads() const {
    ParameterList all;
    for (const auto& region : reads_) std::ranges::remove_copy(region, std::back_inserter(all), kNone);
    return all;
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
    const bool is_tracked_op = event.kind == Kind::Op && !event.has(flag::kGradOff);
    for (const Operand& input : event.inputs) {
      const bool is_trainable = input.has(Operand::kRequiresGrad) && !input.has(Operand::kGradient);
      const Meaning* meaning = is_trainable ? process.meaning(input.id) : nullptr;
      if (meaning == nullptr || meaning->role != Meaning::Role::Itself) continue;
      if (event.kind == Kind::Recomputed ||
          (is_tracked_op && process.code.has_frame(event.stack, FrameRole::Checkpoint)))
        read.push_back(meaning->parameters[0]);
    }
    const bool ends_recomputation = event.kind == Kind::Recomputed || event.kind == Kind::BackwardBegin;
    if (ends_recomputation && event.value != 0 && event.value < ordinal)
      found.push_back({ordinal - event.value, std::exchange(read, {})});
  });
  return found;
}

StackId checkpoint_around(const Process& process, Ordinal op) {
  return checkpoint_in(process.code, process.event_at(op).stack);
}

CheckpointFault examine_checkpoint_error(const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  CheckpointFault fault{.backward = index,
                        .forward_op = backward.failed_op,
                        .checkpoint = checkpoint_around(process, backward.failed_op)};
  const ValueGraph graph(process, backward.failed_op, backward.begin);
  const auto evaluation = std::ranges::find_if(graph.nodes(), [&](const ValueNode& node) {
    return node.barrier == Barrier::GradOff && is_in_forward(process.code, node.stack) &&
           checkpoint_in(process.code, node.grad_off_at) == 0;
  });
  if (evaluation != graph.nodes().end()) {
    fault.reason = CheckpointFault::Reason::EvaluatedBetween;
    fault.grad_off_at = evaluation->grad_off_at;
  } else if (tells_of(backward.error, TorchError::RecomputedShapes)) {
    fault.reason = CheckpointFault::Reason::OtherShapes;
  }
  return fault;
}

std::optional<CheckpointFault> find_other_reads(const Process& process, size_t index) {
  const Backward& backward = process.backwards[index];
  const std::vector<Recomputation> recomputations = recomputations_in(process, backward);
  if (recomputations.empty()) return std::nullopt;
  const Ordinal earliest = std::ranges::min(recomputations, {}, &Recomputation::forward_op).forward_op;
  size_t before = index;
  while (before > 0 && process.backwards[before - 1].end > earliest) --before;
  const ValueGraph graph(process, process.after_backwards(before), backward.begin);
  std::set<Ordinal> recomputed;
  for (const Recomputation& each : recomputations) recomputed.insert(each.forward_op);
  const Regions regions(graph, recomputed);
  for (auto [forward_op, read] : recomputations) {
    const std::set<ParameterId>* original = regions.reads_around(forward_op);
    std::erase_if(read, [&](ParameterId id) { return original == nullptr || original->contains(id); });
    if (read.empty()) continue;
    std::ranges::sort(read);
    read.erase(std::unique(read.begin(), read.end()), read.end());
    return CheckpointFault{.reason = CheckpointFault::Reason::OtherParameters,
                           .backward = index,
                           .forward_op = forward_op,
                           .checkpoint = checkpoint_around(process, forward_op),
                           .extra_reads = read,
                           .forward_reads = regions.all_reads()};
  }
  return std::nullopt;
}

RuleResult compare_recomputations(const Job& job, const Process& process) {
  constexpr size_t kMostCompared = 4;
  RuleResult result;
  std::set<std::pair<StackId, Ordinal>> kinds;
  for (size_t index = 0; index < process.backwards.size(); ++index) {
    const Backward& backward = process.backwards[index];
    if (!backward.completed() || !backward.has_ops()) continue;
    const Ordinal length = backward.end - backward.begin;
    if (length > kLongestForwardSearched) {
      result.skip("what checkpoints read again, in very long backward passes");
      continue;
    }
    if (!kinds.emplace(backward.stack, length).second) continue;
    if (!result.is_within(kinds.size(), kMostCompared, "what checkpoints read again, in kinds of backward")) break;
    if (const std::optional<CheckpointFault> fault = find_other_reads(process, index)) {
      result.add(process, describe(job, process, *fault));
      return result;
    }
  }
  return result;
}

}  // namespace

template <>
RuleResult check<FindingKind::CheckpointMismatch>(const Job& job) {
  RuleResult result;
  for (const auto& process : job.processes) {
    if (!process->backwards.empty() && tells_of(process->backwards.back().error, TorchError::RecomputedOtherwise))
      result.add(*process, describe(job, *process, examine_checkpoint_error(*process, process->backwards.size() - 1)));
  }
  if (job.processes[0]->code.has_any_frame(FrameRole::Checkpoint))
    result.add_all(on_each_kind_of_rank(job, "what checkpoints read again", compare_recomputations));
  return result;
}

}  // namespace gradblame
