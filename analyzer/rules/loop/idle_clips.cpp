// A call of torch's clipping that finds no gradient, or does not bind, changes nothing that the ledger could measure.
#include "analyzer/advice/faults/clipping.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

constexpr size_t kFewestIdleSteps = 2, kMostStepsSearched = 8;
constexpr Ordinal kLongestStepSearched = 2'000'000;

struct ClipCalls {
  StackId stack = 0;
  std::set<const Step*> steps{};
  bool has_operands = false;
  bool finds_zeros = false, finds_applied = false, finds_fresh = false;
  bool binds = false, is_unlimited = false;

  bool finds_nothing() const { return !finds_applied && (!has_operands || finds_zeros); }
  bool is_idle() const { return !finds_fresh && (finds_applied || finds_nothing()); }

  void add(const ledger::Change& change) {
    (change.before.is_zero() ? finds_zeros : change.is_spent && !change.is_used ? finds_applied : finds_fresh) = true;
    binds = binds || !change.is_scaling() || change.has_factor();
  }
};

void add_calls(const ledger::AuditedStep& step, std::map<StackId, ClipCalls>& by_line) {
  const Code& code = step.process->code;
  std::unordered_map<StackId, bool> clipping;
  const auto calls_at = [&](StackId stack) -> ClipCalls* {
    const auto [known, is_new] = clipping.try_emplace(stack);
    if (is_new) known->second = code.is_inside(stack, FrameRole::Clipping);
    return known->second ? &by_line.try_emplace(code.location(stack), ClipCalls{stack}).first->second : nullptr;
  };
  std::map<Ordinal, ClipCalls*> by_op;
  const auto is_boundless = [](const Operand& each) { return each.has(Operand::kInf | Operand::kHuge); };
  step.process->trace.visit(std::max<Ordinal>(step.begin, 1), step.step->ordinal, [&](Ordinal at, const Event& event) {
    if (event.kind == Kind::OpValues && by_op.contains(at - event.value))
      by_op[at - event.value]->is_unlimited |= std::ranges::any_of(event.outputs, is_boundless);
    ClipCalls* calls = event.kind == Kind::Op ? calls_at(event.stack) : nullptr;
    if (calls == nullptr) return;
    by_op[at] = calls;
    calls->steps.insert(step.step);
    calls->has_operands |=
        ops::has(step.process->trace.text(event.name), ops::Norm) ||
        std::ranges::any_of(event.inputs, [](const Operand& each) { return each.has(Operand::kWritten); });
  });
  for (const ledger::SteppedGradient& gradient : step.gradients) {
    for (const ledger::Change& change : gradient.changes) {
      if (ClipCalls* calls = calls_at(change.stack)) calls->add(change);
    }
  }
}

}  // namespace

RuleResult find_idle_clips(const Job& job, const Process& process) {
  RuleResult result;
  if (process.code.native() == nullptr && !process.code.has_any_frame(FrameRole::Clipping)) return result;
  // The first steps, and the last, in which a call that was added later shows.
  const std::vector<ledger::AuditedStep>& steps = ledger::ledger_of(job).of(process).steps;
  std::map<StackId, ClipCalls> by_line;
  for (size_t index = 0; index < steps.size(); ++index) {
    const bool is_at_end = std::min(index, steps.size() - 1 - index) < kMostStepsSearched;
    if (is_at_end && steps[index].step->ordinal - steps[index].begin <= kLongestStepSearched)
      add_calls(steps[index], by_line);
  }
  // Beside a call that does clip, an idle one is there for the norm that it returns, or for parameters at rest.
  if (!std::ranges::all_of(by_line, [](const auto& each) { return each.second.is_idle(); })) return result;
  for (const auto& [line, calls] : by_line) {
    if (calls.steps.size() < kFewestIdleSteps) continue;
    if (calls.finds_nothing()) {
      result.add(process, describe(process, WrongClip{WrongClip::Reason::BeforeBackward, calls.stack}));
    } else if (!calls.binds && !calls.is_unlimited) {
      result.add(process, describe(process, WrongClip{WrongClip::Reason::AfterStepInVain, calls.stack}));
    }
  }
  return result;
}

}  // namespace gradblame
