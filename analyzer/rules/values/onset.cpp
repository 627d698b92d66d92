#include "analyzer/rules/values/onset.h"

#include "analyzer/causes/non_finite_origins.h"
#include "analyzer/control/guards_between.h"
#include "analyzer/lore/errors.h"
#include "analyzer/model/ending.h"

namespace gradblame {
namespace {

using Harm = Onset::Harm;

// Bad backwards in a row at the end of a run. GradScaler may halve its scale 24 times before half precision fits.
constexpr size_t kStuckFromStart = 3, kStuckLater = 8, kStuckInHalf = 25;

// The first bad one among the backwards whose gradients this step applies.
uint32_t first_bad_before(const Process& process, const Step& step, ParameterId id) {
  const Step* previous = process.step_before(step);
  uint32_t found = kNone;
  for (uint32_t index = process.backward_before(step.ordinal); index != kNone; --index) {
    const Backward& backward = process.backwards[index];
    if (previous != nullptr && backward.begin < previous->ordinal) break;
    if (!has_parameter(process.list(backward.reached), id)) continue;
    if (backward.is_non_finite()) found = index;
    if (!has_parameter(process.list(backward.continued), id)) break;
  }
  return found;
}

const Step* first_step_from(const Process& process, Ordinal ordinal) {
  const auto step = std::ranges::lower_bound(process.steps, ordinal, {}, &Step::ordinal);
  return ordinal != 0 && step != process.steps.end() ? step.pin() : nullptr;
}

// A device's weight is read steps after a bad backward. Of `last` and the steps before it that went unread, this is the
// first that applied one; null if none did.
const Step* first_bad_step(const Process& process, ParameterId id, const Step* last) {
  if (process.scaler_updates > 0) return nullptr;  // A scaler applies no bad gradient.
  const Step* found = first_bad_before(process, *last, id) != kNone ? last : nullptr;
  uint32_t unread = process.parameters[id].values.unread_steps;
  for (const Step* step = last; unread > 0 && (step = process.step_before(*step)) != nullptr;) {
    if (step->with_gradient != last->with_gradient && !has_parameter(process.list(step->with_gradient), id)) continue;
    --unread;
    if (first_bad_before(process, *step, id) != kNone) found = step;
  }
  return found;
}

const Step* spoiling_step(const Process& process, ParameterId id) {
  const Step* seen = first_step_from(process, process.parameters[id].values.spoiled_by);
  const Step* earlier = first_bad_step(process, id, seen);
  return earlier != nullptr ? earlier : seen;
}

std::optional<Onset> spoiled_weights(const Process& process) {
  ParameterList spoiled;
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    if (first_step_from(process, process.parameters[id].values.spoiled_by) != nullptr) spoiled.push_back(id);
  }
  if (spoiled.empty()) return std::nullopt;
  const auto found_at = [&](ParameterId id) { return process.parameters[id].values.spoiled_by; };
  std::ranges::stable_sort(spoiled, {}, found_at);
  // Clipping spreads one bad gradient to all, so any of them may show the way.
  constexpr size_t kMostTried = 64;
  const Step* step = spoiling_step(process, spoiled[0]);
  for (size_t index = 1; index < spoiled.size(); index += spoiled.size() / kMostTried + 1)
    step = std::ranges::min(step, spoiling_step(process, spoiled[index]), {}, &Step::ordinal);
  Onset onset{.process = &process, .harm = Harm::Weights, .step = step->step, .spoiler = step};
  const uint32_t last = process.backward_before(step->ordinal);
  for (const ParameterId id : spoiled) {
    const bool was_found_late = process.parameters[id].values.unread_steps > 0 && last != kNone &&
                                has_parameter(process.list(process.backwards[last].non_finite), id);
    if (found_at(id) == step->ordinal || was_found_late) onset.spoiled.push_back(id);
  }
  if (onset.spoiled.empty()) onset.spoiled = {spoiled[0]};
  std::ranges::sort(onset.spoiled);
  for (size_t index = 0; index < onset.spoiled.size(); index += onset.spoiled.size() / kMostTried + 1)
    onset.backward = std::min(onset.backward, first_bad_before(process, *step, onset.spoiled[index]));
  return onset;
}

std::optional<Onset> applied_bad_loss(const Process& process) {
  for (const Backward& backward : process.backwards.representatives()) {
    const uint32_t index = backward.index;
    if (backward.loss_classes == 0 || backward.non_finite != 0 || backward.reached == 0 || !backward.completed() ||
        !backward.accumulates() || backward.values_told_by == 0)
      continue;
    const Step* step = first_step_from(process, backward.end);
    if (step != nullptr && step->with_gradient != 0 &&
        first_bad_before(process, *step, process.list(backward.reached)[0]) <= index)
      return Onset{&process, Harm::LossOnly, backward.step, index};
  }
  return std::nullopt;
}

// The first of the bad backwards that end the run, as far as its readings go.
uint32_t start_of_last_bad(const Process& process, size_t end) {
  auto first = static_cast<uint32_t>(end);
  while (first > 0 && process.backwards[first - 1].is_non_finite()) --first;
  return first;
}

std::optional<Onset> stuck(const Process& process) {
  const size_t end = process.backwards_with_values();
  const uint32_t first = start_of_last_bad(process, end);
  const size_t count = end - first;
  if (count == 0) return std::nullopt;
  const Backward &start = process.backwards[first], &last = process.backwards[end - 1];
  const bool may_be_scale = process.scaler_updates > 0 && last.loss_classes == 0 &&
                            (last.turned.op == 0 || (last.turned.classes & Operand::kHalf) != 0);
  const ParameterList& reached = process.list(start.non_finite);
  // Without an optimizer, or under an engine, no weight is read, and only the next loss tells that a bad gradient was
  // applied.
  const bool was_applied = last.loss_classes != 0 && !reached.empty() &&
                           (process.has_engine || (process.steps.empty() && process.parameters[reached[0]].updated));
  const size_t needed = may_be_scale ? kStuckInHalf : first == 0 || was_applied ? kStuckFromStart : kStuckLater;
  if (count < needed || last.reached == 0) return std::nullopt;
  return Onset{&process, Harm::Stuck, start.step, first};
}

bool gave_up_on(const Process& process, const ValueNode& test) {
  const Failure* failure = process.fatal_failure();
  if (failure == nullptr) return !test.has(ops::GivesArray);
  const Code& code = process.code;
  const auto is_raise = [](const syntax::Statement& each) { return each.type == syntax::Statement::Type::Raise; };
  const Call tested = code.own_call(test.stack), raised = code.own_call(failure->stack);
  return tested.file == raised.file && tested.function == raised.function &&
         (tested.line == raised.line || std::ranges::any_of(code.statements_at(failure->stack), is_raise));
}

// The op whose NaN or Inf the program last looked at, through comparisons and `any`.
NodeId tested_value(const NonFiniteOrigins& origins, NodeId test) {
  constexpr size_t kMostLookedAt = 16;
  std::vector<NodeId> open = {test};
  for (size_t next = 0; next < std::min(open.size(), kMostLookedAt); ++next) {
    for (const ValueEdge& edge : origins.graph().inputs(open[next])) {
      const NonFiniteOrigin* origin = origins.of_result(edge.from);
      const bool is_bad = origin != nullptr && (origin->is_certain || origins.classes().is_unread(edge.from));
      if (is_bad && origin->type != NonFiniteOrigin::Type::Constant) return edge.from;
      if (!edge.floating() && edge.from != kNone) open.push_back(edge.from);
    }
  }
  return kNone;
}

// The program may test a sum that it keeps in Python, of the losses of several micro-batches.
std::optional<Onset> bad_loss_of_last_step(const Process& process) {
  if (process.steps.empty()) return std::nullopt;
  for (size_t index = process.backward_before(process.steps.back().ordinal) + 1U; index < process.backwards.size();
       ++index) {
    const Backward& backward = process.backwards[index];
    if (backward.loss_classes != 0) return Onset{&process, Harm::Stopped, backward.step, static_cast<uint32_t>(index)};
  }
  return std::nullopt;
}

std::optional<Onset> stopped(const Process& process) {
  const Ending ending = ending_of(process);
  if (ending != Ending::Raised && ending != Ending::BadStatus) return std::nullopt;
  const uint32_t last = process.backward_before(process.trace.end());
  if (last != kNone && tells_of(process.backwards[last].error, TorchError::AnomalyFound))
    return Onset{&process, Harm::Stopped, process.backwards[last].step, last};
  const Ordinal end = process.fatal_failure() != nullptr ? process.fatal_failure()->ordinal : process.trace.end();
  const NonFiniteOrigins origins(ValueGraph(process, last != kNone ? process.backwards[last].begin : 1, end));
  const ValueGraph& graph = origins.graph();
  auto test = static_cast<NodeId>(graph.nodes().size() - 1);
  while (test != kNone && process.code.is_inside(graph.node(test).stack, FrameRole::Printing)) --test;
  if (test == kNone || !gave_up_on(process, graph.node(test))) return std::nullopt;
  const ValueNode& node = graph.node(test);
  const bool is_test = node.barrier == Barrier::Exit || node.has(ops::TestsTruth) || (node.flags & flag::kFailed) != 0;
  const NodeId value = is_test ? tested_value(origins, test) : kNone;
  if (value == kNone) return is_test ? bad_loss_of_last_step(process) : std::nullopt;
  Onset onset{&process, Harm::Stopped, process.step_count + 1};
  const NonFiniteOrigin::Type type = origins.of_result(value)->type;
  const bool is_of_backward = type == NonFiniteOrigin::Type::Gradient || type == NonFiniteOrigin::Type::Outside ||
                              type == NonFiniteOrigin::Type::Unread;
  if (is_of_backward && last != kNone && process.backwards[last].is_non_finite()) onset.backward = last;
  onset.tested = graph.node(value).ordinal;
  return onset;
}

// One bad loss at the very end may be a batch that is dropped as usual, unless its guard has a way out of the loop.
bool can_give_up(const Process& process, StackId loss, StackId skipped) {
  const std::vector<GuardOnWay> guards = guards_between(process.code, loss, skipped);
  return process.exited && std::ranges::any_of(guards, &GuardOnWay::ends_training);
}

// The losses after the last backward, which the same op made as that backward's; none unless all were NaN or Inf.
std::vector<Ordinal> bad_losses_without_backward(const Process& process) {
  constexpr Ordinal kMostEventsSearched = 1'000'000;
  const size_t last = process.backwards.size() - 1;
  const Ordinal first = process.backwards[last].end, end = std::min(process.trace.end(), first + kMostEventsSearched);
  std::set<Ordinal> bad;
  process.trace.visit(first, end, [&](Ordinal ordinal, const Event& event) {
    const auto is_bad = [](const Operand& each) { return each.has(Operand::kNonFinite); };
    if (event.kind == Kind::OpValues && std::ranges::any_of(event.outputs, is_bad)) bad.insert(ordinal - event.value);
  });
  if (bad.empty()) return {};
  const ValueGraph graph = ValueGraph::leading_to(process, last);
  const NodeId call = graph.node_at(process.backwards[last].begin);
  // The guard may stand before the last few ops, as before a division by the number of micro-batches.
  std::set<StackId> makers;
  const auto first_input = [&](NodeId node) {
    return node != kNone && !graph.inputs(node).empty() ? graph.inputs(node)[0].from : kNone;
  };
  for (NodeId node = first_input(call); node != kNone;
       node = graph.node(node).has(ops::Scales) ? first_input(node) : kNone)
    makers.insert(graph.node(node).stack);
  std::vector<Ordinal> losses;
  bool is_one_finite = false;
  StackId maker = 0;
  process.trace.visit(first, *bad.rbegin() + 1, [&](Ordinal ordinal, const Event& event) {
    if (event.kind != Kind::Op || !makers.contains(event.stack) || (maker != 0 && event.stack != maker)) return;
    maker = event.stack;
    bad.contains(ordinal) ? losses.push_back(ordinal) : void(is_one_finite = true);
  });
  return is_one_finite ? std::vector<Ordinal>() : losses;
}

std::optional<Onset> guarded(const Process& process) {
  if (process.backwards.empty() || !process.backwards.back().completed()) return std::nullopt;
  const Backward& last = process.backwards.back();
  const bool was_stepped = !process.steps.empty() && process.steps.back().ordinal > last.end;
  if (last.is_non_finite() && !was_stepped && !process.steps.empty() && process.scaler_updates == 0 &&
      can_give_up(process, last.stack, process.steps.back().stack))
    return Onset{&process, Harm::Guarded, last.step, static_cast<uint32_t>(process.backwards.size() - 1)};
  const std::vector<Ordinal> losses = bad_losses_without_backward(process);
  if (losses.empty()) return std::nullopt;
  const StackId loss = process.event_at(losses[0]).stack;
  if (losses.size() < kStuckFromStart && !can_give_up(process, loss, last.stack)) return std::nullopt;
  return Onset{.process = &process,
               .harm = Harm::Guarded,
               .step = last.step + (was_stepped || process.steps.empty() ? 1 : 0),
               .tested = losses[0]};
}

}  // namespace

const Step* unread_step_on_bad_gradients(const Process& process) {
  for (ParameterId id = 0; id < process.parameters.size(); ++id) {
    const Step* last = first_step_from(process, process.parameters[id].values.lost_after);
    if (const Step* step = last != nullptr ? first_bad_step(process, id, last) : nullptr) return step;
  }
  return nullptr;
}

std::optional<Onset> onset_of(const Process& process) {
  std::optional<Onset> onset = spoiled_weights(process);
  if (!onset) onset = stuck(process);
  if (std::optional<Onset> stop = stopped(process)) {
    if (!onset) return stop;
    onset->tested = stop->tested;
  }
  if (!onset) onset = guarded(process);
  return onset ? onset : applied_bad_loss(process);
}

}  // namespace gradblame
