// A tensor that was saved for backward was overwritten before a backward read it, whether or not PyTorch noticed.
#include "analyzer/advice/faults/inplace_modification.h"

#include <fmt/core.h>

#include "analyzer/causes/inplace_layer.h"
#include "analyzer/graph/regions.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

class StaleReadExaminer {
 public:
  StaleReadExaminer(const Process& process, const StaleRead& read)
      : process_(process),
        code_(process.code),
        read_(read),
        event_(read.event),
        op_(short_op_name(process.trace.text(read.event.subject))),
        saved_by_(back(event_.value)),
        written_by_(back(event_.other)) {
    const Meaning* meaning = nullptr;
    for (const auto* side : {&event_.inputs, &event_.outputs}) {
      if (meaning == nullptr && !side->empty()) meaning = process.meaning((*side)[0].id);
    }
    if (meaning != nullptr && meaning->parameters.size() == 1) parameter_ = &process.parameters[meaning->parameters[0]];
  }

  // Writes that torch itself makes on purpose, and tensors that a node saves but does not use.
  bool is_harmless() const {
    if (event_.has(flag::kNoticed)) return false;
    // gradcheck moves each input a little, and back again.
    if (code_.has_frame(event_.stack, FrameRole::Gradcheck)) return true;
    // Libraries assign to .data to move a tensor or to shard it, and put the same values back.
    if (assigns_data()) return code_.call(event_.stack).origin != Origin::User || event_.has(flag::kInBackward);
    const bool is_statistic = is_buffer() && ops::keeps_running_statistics(process_.trace.text(event_.name));
    return is_broadcast() || is_statistic || (event_.has(flag::kInBackward) && !is_optimizer());
  }

  std::vector<std::string> parameters() const {
    return parameter_ != nullptr && !is_buffer() ? std::vector{parameter_->name} : std::vector<std::string>();
  }

  // The graph is `kept` from one read to the next, which mostly lies in the same step.
  InplaceFault examine(std::optional<ValueGraph>& kept) const {
    if (!kept || kept->node_at(saved_by_) == kNone || kept->node_at(process_.backwards[read_.backward].begin) == kNone)
      kept = ValueGraph::leading_to(process_, read_.backward, saved_by_);
    const ValueGraph& graph = *kept;
    const auto node = [&](NodeId id) { return id != kNone ? std::optional(graph.node(id)) : std::nullopt; };
    NodeId saver = graph.node_at(saved_by_);
    if (saver != kNone && graph.node(saver).ends_region() && !event_.outputs.empty())
      saver = saver_in_region(graph, saver, event_.outputs[0].id);
    const std::optional<ValueNode> write = node(graph.node_at(written_by_));
    const Writer writer = writer_of(write);
    const bool is_silent = !event_.has(flag::kNoticed) && writer != Writer::Optimizer;
    InplaceFault fault{
        .read = read_,
        .parameter = parameter_,
        .maker = node(parameter_ != nullptr || event_.inputs.empty() ? kNone : graph.maker_of(event_.inputs[0].id)),
        .saver = node(saver),
        .saved_by = saver != kNone ? graph.node(saver).ordinal : saved_by_,
        .written_by = written_by_,
        .op = op_,
        .written_at = writer == Writer::Optimizer ? step_call() : event_.stack,
        .writer = writer,
        .inplace_layer = writer != Writer::Unknown ? inplace_layer(code_, event_.stack) : 0,
        .assigns_data = assigns_data(),
        .may_change_nothing = is_silent && (assigns_data() || event_.has(flag::kHabitual))};
    fault.mistake = mistake_in(fault, write);
    return fault;
  }

 private:
  using Writer = InplaceFault::Writer;

  Ordinal back(uint64_t distance) const {
    return distance != 0 && distance < read_.ordinal ? read_.ordinal - distance : 0;
  }
  bool assigns_data() const { return ops::has(op_, ops::ChecksShallowCopy); }
  bool is_buffer() const { return parameter_ != nullptr && parameter_->is_buffer; }
  bool is_broadcast() const { return code_.call(event_.stack).is(FrameRole::BufferBroadcast); }

  bool is_tracked_write() const {
    const Event write = process_.event_at(written_by_);
    return !write.has(flag::kGradOff) && std::ranges::any_of(write.inputs, [](const Operand& each) {
      return each.has(Operand::kWritten) && each.has(Operand::kRequiresGrad);
    });
  }

  // A closure runs inside step() too, and what it writes is not the optimizer's doing.
  bool is_optimizer() const {
    if (code_.is_inside(event_.stack, FrameRole::Optimizer)) return true;
    for (const Call& call : code_.calls(event_.stack)) {
      if (call.is(FrameRole::Forward) || call.is(FrameRole::LightningAutomatic)) return false;
      if (call.is(FrameRole::OptimizerBase)) return !is_buffer() && !is_tracked_write();
    }
    return false;
  }

  // The call of step(), also where the optimizer's own code is not torch's.
  StackId step_call() const {
    for (const Call& call : code_.calls(event_.stack)) {
      if (call.is(FrameRole::OptimizerStep) && !code_.call(code_.caller(call.stack)).is(FrameRole::OptimizerStep))
        return call.stack;
    }
    return event_.stack;
  }

  Writer writer_of(const std::optional<ValueNode>& write) const {
    if (written_by_ == 0) return Writer::Unknown;
    if (is_broadcast()) return Writer::BufferBroadcast;
    if (is_optimizer()) return Writer::Optimizer;
    if (ops::is_torch_collective(process_.trace.text(event_.subject))) return Writer::Collective;
    return !event_.has(flag::kNoticed) && write && write->barrier == Barrier::Data ? Writer::Data : Writer::Op;
  }

  // The same call of backward had been through this graph in the step before, and kept it.
  bool is_graph_retained() const {
    if (read_.backward == 0) return false;
    const Backward &earlier = process_.backwards[read_.backward - 1], &own = process_.backwards[read_.backward];
    return earlier.begin > saved_by_ && (earlier.flags & flag::kKeepsGraph) != 0 &&
           code_.line_key(earlier.stack) == code_.line_key(own.stack);
  }

  static bool is_in_library(const Site& site) {
    return site.user_frame() != nullptr && site.user_frame() != site.location();
  }

  static bool are_in_one_library_call(const Site& one, const Site& other) {
    return is_in_library(one) && is_in_library(other) &&
           Site{{*one.user_frame()}}.is_on_line_of({{*other.user_frame()}});
  }

  InplaceFault::Mistake mistake_in(const InplaceFault& fault, const std::optional<ValueNode>& write) const {
    using enum InplaceFault::Mistake;
    const Site written = process_.site(event_.stack);
    switch (fault.writer) {
      case Writer::BufferBroadcast:
        return BuffersBroadcast;
      case Writer::Optimizer:
        return is_graph_retained() ? GraphRetained : StepTooEarly;
      case Writer::Data:
        if (are_in_one_library_call(written, process_.site_of(fault.saved_by))) return LibraryBug;
        return parameter_ != nullptr || assigns_data() ? WeightsSetTooEarly : SharedMemory;
      case Writer::Collective:
        return SharedMemory;
      case Writer::Unknown:
      case Writer::Op:
        break;
    }
    if (fault.inplace_layer != 0) return InplaceLayer;
    if (ops::has(op_, ops::RenormsEmbedding)) return EmbeddingRenorm;
    const bool is_librarys_own = are_in_one_library_call(written, process_.site_of(fault.saved_by)) ||
                                 (fault.maker && are_in_one_library_call(written, process_.site(fault.maker->stack)));
    if (fault.writer == Writer::Op && is_in_library(written) && parameter_ == nullptr && !is_librarys_own)
      return ArgumentOfLibrary;
    return parameter_ != nullptr || !write || write->barrier == Barrier::GradOff ? UntrackedWrite : InplaceOp;
  }

  const Process& process_;
  const Code& code_;
  const StaleRead& read_;
  const Event& event_;
  std::string_view op_;
  Ordinal saved_by_, written_by_;
  const Parameter* parameter_ = nullptr;
};

}  // namespace

template <>
RuleResult check<FindingKind::InplaceModification>(const Job& job) {
  if (job.hides_training()) return {};
  RuleResult result{.covered = {"in-place writes"}};
  OncePerLikeness explanations;
  for (const auto& process : job.processes) {
    std::optional<ValueGraph> graph;
    for (const StaleRead& read : process->stale_reads) {
      const StaleReadExaminer examiner(*process, read);
      if (examiner.is_harmless()) continue;
      // One line that writes in every step is one finding, as its first write was judged.
      const std::string likeness =
          fmt::format("{} {}", process->code.line_key(read.event.stack), read.event.has(flag::kNoticed));
      Finding finding = explanations.get(*process, likeness,
                                         [&] { return std::vector{describe(*process, examiner.examine(graph))}; })[0];
      finding.parameters = examiner.parameters();
      result.add(*process, std::move(finding));
    }
  }
  return result;
}

}  // namespace gradblame
