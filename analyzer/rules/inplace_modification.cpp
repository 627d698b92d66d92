// A tensor that was saved for backward was overwritten before a backward read it, whether or not PyTorch noticed.
#include <fmt/core.h>

#include <algorithm>

#include "analyzer/advice/settings.h"
#include "analyzer/causes/inplace_layer.h"
#include "analyzer/graph/regions.h"
#include "analyzer/lore/ops.h"
#include "analyzer/model/terms.h"
#include "analyzer/rules/rule.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

enum class Writer : uint8_t { Unknown, Op, Data, Optimizer, BufferBroadcast, Collective };

class Story {
 public:
  Story(const Process& process, const StaleRead& read)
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
    if (code_.has_file(event_.stack, "/torch/autograd/gradcheck.py")) return true;
    // Libraries assign to .data to move a tensor or to shard it, and put the same values back.
    if (rebinds()) return code_.call(event_.stack).origin != Origin::User || event_.has(flag::kInBackward);
    const std::string_view node = process_.trace.text(event_.name);
    const bool is_statistic = (contains(node, "BatchNorm") || contains(node, "InstanceNorm")) &&
                              parameter_ != nullptr && parameter_->is_buffer;
    return is_broadcast() || is_statistic || (event_.has(flag::kInBackward) && !is_optimizer());
  }

  std::vector<std::string> parameters() const {
    return parameter_ != nullptr && !parameter_->is_buffer ? std::vector{parameter_->name} : std::vector<std::string>();
  }

  // The graph is `kept` from one story to the next, which mostly lies in the same step.
  Finding tell(std::optional<ValueGraph>& kept) const {
    if (!kept || kept->node_at(saved_by_) == kNone || kept->node_at(process_.backwards[read_.backward].begin) == kNone)
      kept = ValueGraph::leading_to(process_, read_.backward, saved_by_);
    const ValueGraph& graph = *kept;
    const Writer writer = writer_in(graph);
    const Backward& backward = process_.backwards[read_.backward];
    NodeId saver = graph.node_at(saved_by_);
    if (saver != kNone && graph.node(saver).ends_region() && !event_.outputs.empty())
      saver = saver_in_region(graph, saver, event_.outputs[0].id);
    const Ordinal saved_by = saver != kNone ? graph.node(saver).ordinal : saved_by_;
    const Site saved = process_.site_of(saved_by), needed = process_.site(backward.stack);
    const std::string saver_name =
        saver != kNone ? fmt::format("`{}`", graph.node(saver).name) : std::string(process_.trace.text(event_.name));
    Finding finding{
        .kind = FindingKind::InplaceModification,
        .message = fmt::format("{} was overwritten after {} saved it for backward",
                               parameter_ != nullptr ? process_.spoken(parameter_->name) : "a tensor", saver_name),
        .step = backward.step,
        .cause = cause_for(writer),
        .victim = saved,
        .focus = {.backward = read_.backward, .cause = written_by_, .victim = saved_by}};
    if (const NodeId maker = event_.inputs.empty() ? kNone : graph.maker_of(event_.inputs[0].id);
        maker != kNone && parameter_ == nullptr) {
      const Site made = process_.site(graph.node(maker).stack);
      if (made.brief() != saved.brief())
        finding.story.push_back({Role::Made, fmt::format("It was made here, by `{}`", graph.node(maker).name), made});
    }
    finding.story.push_back({Role::Saved, fmt::format("Before that, {} saved it here", saver_name), saved});
    finding.story.push_back({Role::Needed, "and this backward needed the old values", needed});
    finding.only_changes_values = !event_.has(flag::kNoticed);
    judge(finding, writer);
    advise(finding, writer, graph);
    return finding;
  }

 private:
  Ordinal back(uint64_t distance) const {
    return distance != 0 && distance < read_.ordinal ? read_.ordinal - distance : 0;
  }
  bool rebinds() const { return op_ == ops::kShallowCopyCheck; }  // `x.data = y`
  bool is_broadcast() const {
    return code_.is_inside(event_.stack, "/nn/parallel/distributed.py") &&
           code_.call(event_.stack).function.ends_with("broadcast_coalesced");
  }

  bool is_optimizer() const {
    const std::vector<Call> calls = code_.calls(event_.stack);
    const bool in_step = std::any_of(calls.begin(), calls.end(), [](const Call& call) {
      return call.file.ends_with("/optim/optimizer.py") || contains(call.function, "optim::");
    });
    const bool in_forward = std::any_of(calls.begin(), calls.end(), [](const Call& call) {
      return call.function.ends_with("forward") || call.function.ends_with("training_step");
    });
    return code_.is_inside(event_.stack, "/torch/optim/") ||
           (in_step && !in_forward && (parameter_ == nullptr || !parameter_->is_buffer));
  }

  bool through_data(const ValueGraph& graph) const {
    const NodeId write = graph.node_at(written_by_);
    return write != kNone && graph.node(write).barrier == Barrier::Data;
  }

  // The call of step(), also where the optimizer's own code is not torch's.
  StackId step_call() const {
    for (const Call& call : code_.calls(event_.stack)) {
      if (call.file.ends_with("/optim/optimizer.py") && call.function.ends_with("wrapper")) return call.stack;
    }
    return event_.stack;
  }

  Writer writer_in(const ValueGraph& graph) const {
    if (written_by_ == 0) return Writer::Unknown;
    if (is_broadcast()) return Writer::BufferBroadcast;
    if (is_optimizer()) return Writer::Optimizer;
    if (process_.trace.text(event_.subject).starts_with("c10d::")) return Writer::Collective;
    return !event_.has(flag::kNoticed) && through_data(graph) ? Writer::Data : Writer::Op;
  }

  Cause cause_for(Writer writer) const {
    const Site written = process_.site(event_.stack);
    if (writer == Writer::Unknown)
      return {.label = "The write itself was not seen: it came from compiled code, an extension or another thread"};
    if (writer == Writer::BufferBroadcast)
      return {CauseKind::BufferBroadcast, "This call of the DDP wrapper overwrites it, by broadcasting the buffers",
              written};
    if (writer == Writer::Optimizer)
      return {CauseKind::OptimizerStep, "This optimizer step overwrites it", process_.site(step_call())};
    if (rebinds())
      return {CauseKind::Data, say(process_, "It is given other values here, by assigning to {data}"), written};
    if (writer == Writer::Data)
      return {CauseKind::Data, say(process_, "`{0}` overwrites it here, through {data}", {std::string(op_)}), written};
    const ModuleId module = inplace_layer(code_, event_.stack);
    if (module == 0) return {CauseKind::InplaceOp, fmt::format("`{}` overwrites it here", op_), written};
    return blame_inplace_layer(process_, CauseKind::InplaceOp, module, event_.stack);
  }

  void judge(Finding& finding, Writer writer) const {
    if (event_.has(flag::kNoticed)) {
      finding.context = "PyTorch stopped with \"modified by an inplace operation\".";
    } else if (writer != Writer::Optimizer && (rebinds() || event_.has(flag::kHabitual))) {
      finding.severity = Severity::Note;
      finding.context =
          rebinds() ? "PyTorch cannot notice this. The gradient is wrong unless the new values equal the old ones."
                    : "PyTorch cannot notice this write. The same op also ran before the save, so it may change "
                      "nothing, as a fixed mask would. If it does change the tensor, the gradient is wrong.";
      finding.open_question = {
          GapKind::Undecided,
          fmt::format("whether the write at {} changes the values that were saved at {}", finding.cause.site.brief(),
                      finding.victim->brief()),
          "move the write before the forward; or allow this inplace-modification, if it changes nothing"};
    } else {
      finding.context =
          "PyTorch cannot notice this write, so backward went on with the new values and the gradient is wrong.";
    }
  }

  // The graph is older than an earlier backward that kept it, so the step is the writer but not the mistake.
  const Backward* keeper() const {
    const uint32_t index = read_.backward;
    const Backward* earlier = index > 0 ? &process_.backwards[index - 1] : nullptr;
    const bool same_call =
        earlier != nullptr && code_.line_key(earlier->stack) == code_.line_key(process_.backwards[index].stack);
    return same_call && earlier->begin > saved_by_ && (earlier->flags & flag::kKeepsGraph) != 0 ? earlier : nullptr;
  }

  static bool is_within_one_library_call(const Finding& finding) {
    const auto is_librarys = [](const Site& site) {
      return site.user_frame() != nullptr && site.user_frame() != site.location();
    };
    return is_librarys(finding.cause.site) && is_librarys(*finding.victim) &&
           finding.cause.site.brief() == finding.victim->brief();
  }

  void advise(Finding& finding, Writer writer, const ValueGraph& graph) const {
    const std::string clone = fmt::format("give the op at {} a .clone() of the tensor", finding.victim->brief());
    if (writer == Writer::BufferBroadcast) {
      finding.fixes = {
          "if the buffers are constant, set " +
              broadcast_buffers_setting(process_, process_.wraps.empty() ? 0 : process_.wraps.back().stack),
          "or concatenate the inputs and call the wrapper once"};
    } else if (writer == Writer::Optimizer && keeper() != nullptr) {
      finding.remarks = {say(
          process_,
          "The step is the writer but not the mistake: retain_graph{on} keeps a graph from an earlier step in use.")};
      finding.fixes = {say(process_,
                           "compute what comes from {0} anew in each step, or detach it, and drop retain_graph{on}",
                           {finding.victim->brief()})};
    } else if (writer == Writer::Optimizer) {
      finding.fixes = {"run every backward before any optimizer steps",
                       fmt::format("or repeat the forward at {} after the step", finding.victim->brief())};
    } else if (writer == Writer::Data && is_within_one_library_call(finding)) {
      finding.fixes = {
          fmt::format("the library both saves and overwrites it within the call at {}, so the fault is its "
                      "own: do without this layer or option of it, or try another version",
                      finding.victim->brief())};
    } else if (writer == Writer::Data && (parameter_ != nullptr || rebinds())) {
      finding.fixes = {"move the write before the first forward of the step, or after backward", "or " + clone};
    } else if (writer == Writer::Collective || writer == Writer::Data) {
      finding.fixes = {"write to a .detach().clone() of the tensor", "or move the write after backward"};
    } else if (const ModuleId module = inplace_layer(code_, event_.stack); module != 0 && writer != Writer::Unknown) {
      finding.fixes = {build_out_of_place(process_, module)};
    } else if (op_ == "embedding_renorm_") {
      finding.fixes = {fmt::format("max_norm makes each lookup rewrite the table: use weight.clone() at {}",
                                   finding.victim->brief())};
    } else if (const Frame* user = finding.cause.site.user_frame();
               user != nullptr && user != finding.cause.site.location() && parameter_ == nullptr) {
      finding.fixes = {fmt::format("the library writes into a tensor that is still needed: if it is an argument of the "
                                   "call at {}, pass a .clone() of it",
                                   finding.cause.site.brief()),
                       "or " + clone};
    } else if (const NodeId write = graph.node_at(written_by_);
               parameter_ != nullptr || write == kNone || graph.node(write).barrier == Barrier::GradOff) {
      finding.fixes = {clone, "or move the write after backward"};
    } else {
      finding.fixes = {out_of_place(), "or write to a .clone(), so that the saved tensor stays as it was"};
    }
  }

  std::string out_of_place() const {
    bool assigns_part = false;
    for (const syntax::Statement& statement : code_.statements_at(event_.stack)) {
      const auto& [target, sign, operand] = statement.update;
      const bool is_part = std::ranges::any_of(statement.targets, &syntax::Access::is_subscripted);
      assigns_part = assigns_part || (is_part && sign.empty());
      if (!sign.empty() && !is_part)
        return fmt::format("write `{0} = {0} {1} {2}`, which makes a new tensor", target, sign,
                           operand.empty() ? "(...)" : operand);
    }
    if (const syntax::Expression line = code_.code_at(event_.stack); line.argument("inplace") != nullptr)
      return "drop inplace=True";
    if (assigns_part || op_ == "copy_" || op_ == "index_put_")
      return say(process_, "build a new tensor with {torch}cat or {torch}where instead of assigning into this one");
    if (!op_.ends_with('_')) return "drop out=, and use the tensor that the op returns";
    if (op_ == "fill_" || op_ == "zero_" || op_ == "normal_" || op_ == "uniform_")
      return say(process_, "make a new tensor, as {torch}full_like or randn_like does, instead of refilling this one");
    return fmt::format("use the out-of-place `{}`", op_.substr(0, op_.size() - 1));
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
  OncePerLikeness stories;
  for (const auto& process : job.processes) {
    std::optional<ValueGraph> graph;
    for (const StaleRead& read : process->stale_reads) {
      const Story story(*process, read);
      if (story.is_harmless()) continue;
      // One line that writes in every step is one finding, as its first write was judged.
      const std::string likeness =
          fmt::format("{} {}", process->code.line_key(read.event.stack), read.event.has(flag::kNoticed));
      Finding finding = stories.get(likeness, [&] { return std::vector{story.tell(graph)}; })[0];
      finding.parameters = story.parameters();
      result.add(*process, std::move(finding));
    }
  }
  return result;
}

}  // namespace gradblame
