#include "analyzer/advice/saver_copy.h"

#include <set>

#include "analyzer/graph/origins.h"
#include "analyzer/lore/ops.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

// Torch's layers and functions return the result of their last op, but for those that return a tuple.
bool hands_result_on(const Call& call) { return call.is(FrameRole::Layer) && !call.is(FrameRole::ReturnsTuple); }

// One call may run different layers, as in a loop over a list of them.
bool always_gives_tensor(const Process& process, const Frame& frame) {
  for (StackId stack = 1; stack < process.trace.stack_count(); ++stack) {
    bool is_plain = true;
    for (const Call& call : process.code.calls(stack)) {
      if (!is_plain && call.file_id == frame.file_id && call.line == frame.line) {
        const Frame other = process.code.frame(call.stack);
        if (other.column == frame.column && other.end_column == frame.end_column) return false;
      }
      is_plain =
          is_plain && (hands_result_on(call) || (call.origin == Origin::Torch && process.code.native() != nullptr));
    }
  }
  return true;
}

bool runs_in_same_call(const Process& process, const Event& op, Ordinal neighbour) {
  const std::optional<Event> other = process.trace.event_at(neighbour);
  return other && other->kind == Kind::Op && process.code.location(other->stack) == process.code.location(op.stack);
}

// Itself, or through a view of it.
bool is_result_written(const Process& process, Ordinal saver, Ordinal write) {
  std::set<TensorId> aliases;
  bool is_written = false;
  process.trace.visit(saver, write, [&](Ordinal ordinal, const Event& event) {
    const bool takes_it = !event.inputs.empty() && aliases.contains(event.inputs[0].id);
    for (const Operand& output : event.outputs) {
      if (ordinal == saver ? !output.has(Operand::kAlias) : takes_it && output.has(Operand::kAlias))
        aliases.insert(output.id);
    }
    is_written = takes_it && event.inputs[0].has(Operand::kWritten);
  });
  return is_written;
}

// Backward stops at the last saver, so an earlier one is not in the trace as such.
bool may_have_other_saver(const Process& process, TensorId tensor, Ordinal saver) {
  const Making making = making_of(process, tensor, saver);
  bool may = making.is_view() ||
             (making.ordinal != 0 && ops::has(short_op_name(process.trace.text(making.op.name)), ops::SavesResult));
  const uint32_t backward = process.backward_before(saver);
  const Ordinal first = std::max(making.ordinal, backward != kNone ? process.backwards[backward].begin : 0) + 1;
  process.trace.visit(first, saver - 1, [&](Ordinal, const Event& event) {
    may = may || (event.kind == Kind::Op && std::ranges::count(event.inputs, tensor, &Operand::id) > 0 &&
                  !event.outputs.empty() && event.outputs[0].has(Operand::kRequiresGrad) &&
                  !ops::has(short_op_name(process.trace.text(event.name)), ops::Adds));
  });
  return may;
}

// The spelling must stand for one object on both lines.
bool is_bound_once(const EditSite& saver, const Frame& write, const std::string& written) {
  const syntax::Outline& outline = saver.outline();
  const syntax::Statement* last = write.file_id == saver.frame().file_id ? outline.at(write.line) : nullptr;
  if (last == nullptr || last->function != saver.statement().function || last->first <= saver.statement().first)
    return false;
  return std::ranges::none_of(outline.assignments_to(written.substr(written.rfind('.') + 1)), [&](size_t index) {
    return outline[index].first >= saver.statement().first && outline[index].first < last->first;
  });
}

}  // namespace

std::optional<Edit> copy_at_saver(const Process& process, const Finding& finding, const std::string& written) {
  const Ordinal ordinal = finding.focus.victim;
  const std::optional<Event> saver = ordinal != 0 ? process.trace.event_at(ordinal) : std::nullopt;
  const auto read = std::ranges::find_if(process.stale_reads, [&](const StaleRead& each) {
    return each.ordinal - each.event.value == ordinal && each.ordinal - each.event.other == finding.focus.cause;
  });
  if (!saver || read == process.stale_reads.end() || saver->kind != Kind::Op ||
      saver->has(flag::kInFunction | flag::kCompiled) || saver->outputs.size() != 1 ||
      std::ranges::any_of(saver->inputs, [](const Operand& each) { return each.has(Operand::kWritten); }) ||
      process.code.has_frame(saver->stack, FrameRole::HookedCall) || runs_in_same_call(process, *saver, ordinal + 1))
    return std::nullopt;
  const std::unique_ptr<EditSite> site = EditSite::at(process, process.site(saver->stack));
  if (!site || !always_gives_tensor(process, site->frame())) return std::nullopt;
  if (is_result_written(process, ordinal, finding.focus.cause))
    return site->edit(site->code().wrap_own("{}.clone()"), kProvedSafe);
  const TensorId saved = read->event.inputs.empty() ? 0 : read->event.inputs[0].id;
  if (std::ranges::count(saver->inputs, saved, &Operand::id) == 0) return std::nullopt;
  if (written.empty() || runs_in_same_call(process, *saver, ordinal - 1) ||
      !is_bound_once(*site, *finding.cause.site.location(), written) || may_have_other_saver(process, saved, ordinal))
    return std::nullopt;
  return site->edit(site->code().wrap_own_operand(written, "{}.clone()"), kProvedSafe);
}

}  // namespace gradblame
