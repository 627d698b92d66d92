// A call of torch's clipping that finds no gradient writes nothing, and so leaves no mark in the ledger.
#include "analyzer/advice/faults/clipping.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

constexpr size_t kFewestIdleSteps = 2, kMostStepsSearched = 8;
constexpr Ordinal kMostEventsSearched = 2'000'000;

struct ClipCalls {
  StackId stack = 0;
  std::set<const Step*> steps{};
  bool has_operands = false;
  bool finds_zeros = false, finds_values = false;

  bool is_idle() const { return !finds_values && (!has_operands || finds_zeros); }
};

void add_calls(const ledger::AuditedStep& step, std::map<StackId, ClipCalls>& by_line) {
  const Code& code = step.process->code;
  std::unordered_map<StackId, bool> clipping;
  const auto calls_at = [&](StackId stack) -> ClipCalls* {
    const auto [known, is_new] = clipping.try_emplace(stack);
    if (is_new) known->second = code.is_inside(stack, FrameRole::Clipping);
    return known->second ? &by_line.try_emplace(code.location(stack), ClipCalls{stack}).first->second : nullptr;
  };
  step.process->trace.visit(std::max<Ordinal>(step.begin, 1), step.step->ordinal, [&](Ordinal, const Event& event) {
    ClipCalls* calls = event.kind == Kind::Op ? calls_at(event.stack) : nullptr;
    if (calls == nullptr) return;
    calls->steps.insert(step.step);
    calls->has_operands |=
        ops::has(step.process->trace.text(event.name), ops::Norm) ||
        std::ranges::any_of(event.inputs, [](const Operand& each) { return each.has(Operand::kWritten); });
  });
  for (const ledger::SteppedGradient& gradient : step.gradients) {
    for (const ledger::Change& change : gradient.changes) {
      if (ClipCalls* calls = calls_at(change.stack))
        (change.before.is_zero() ? calls->finds_zeros : calls->finds_values) = true;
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
    if (is_at_end && steps[index].step->ordinal - steps[index].begin <= kMostEventsSearched)
      add_calls(steps[index], by_line);
  }
  // Beside a call that does clip, an idle one is there for the norm that it returns, or for parameters at rest.
  if (!std::ranges::all_of(by_line, [](const auto& each) { return each.second.is_idle(); })) return result;
  for (const auto& [line, calls] : by_line) {
    if (calls.steps.size() >= kFewestIdleSteps)
      result.add(process, describe(process, WrongClip{WrongClip::Reason::BeforeBackward, calls.stack}));
  }
  return result;
}

}  // namespace gradblame
