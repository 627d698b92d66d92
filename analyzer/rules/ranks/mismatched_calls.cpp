#include "analyzer/rules/ranks/mismatched_calls.h"

#include <algorithm>

#include "analyzer/causes/lost_gradients.h"
#include "analyzer/collectives/skipped_steps.h"
#include "analyzer/control/parting.h"
#include "analyzer/control/uneven_entries.h"
#include "analyzer/graph/origins.h"
#include "analyzer/lore/files.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace divergence {
namespace {

bool is_in_backward(const Collective& call) { return (call.flags & flag::kInBackward) != 0; }

// And not of an evaluation or of logging.
bool is_part_of_training(const Collective& call) {
  return is_in_backward(call) || call.payload != 0 || ((call.flags & flag::kGradOff) == 0 && call.peer >= 0);
}

// A forward at a line that training has not used so far, such as a callback's, is no extra step.
bool is_new_forward(const RankGroup& group) {
  return group.call->step > 1 && is_buffer_broadcast(group.process(), *group.call) && !made_call_before(group, group);
}

bool is_guarded_by(const Branch& branch, Guard::Type type) { return branch.guard && branch.guard->type == type; }
bool is_in_model(const Guard& guard) { return is_in_forward(*guard.scope.code, guard.scope.call.stack); }

// FSDP gathers a unit's weights from the line that calls it; `layers[index](x)` is one line for many units.
bool is_same_call(const RankGroup& one, const RankGroup& other) {
  if (one.call == nullptr || other.call == nullptr) return false;
  const bool gathers_unit =
      !is_in_backward(*one.call) && one.call->payload != 0 && one.process().trace.text(one.call->purpose) == "weights";
  return !gathers_unit &&
         one.process().code.line_key(one.call->stack) == other.process().code.line_key(other.call->stack);
}

// Why the group had no gradient for what other ranks reduced.
std::optional<Cause> missing_gradient(const Job& job, const std::vector<std::string>& disputed,
                                      const RankGroup& group) {
  const Process& process = group.process();
  const uint32_t backward = process.backward_before(group.call->ordinal);
  ParameterList missing;
  for (const std::string& name : disputed) {
    const auto id = process.parameter_named(name);
    if (id && !has_parameter(process.list(group.call->payload), *id)) missing.push_back(*id);
  }
  if (backward == kNone || missing.empty()) return std::nullopt;
  const auto lost = explain_lost_gradients(job, process, backward, missing);
  if (lost.empty() || lost[0].cut.cause.site.location() == nullptr) return std::nullopt;
  Cause cause = lost[0].cut.cause;
  cause.ranks = group.ranks;
  return cause;
}

DifferentParameters different_parameters(const Job& job, const std::vector<std::string>& disputed, const RankGroup& one,
                                         const RankGroup& other) {
  DifferentParameters reason{disputed, missing_gradient(job, disputed, other)};
  if (!reason.missing_gradient) reason.missing_gradient = missing_gradient(job, disputed, one);
  const std::vector<Call> calls = one.process().code.own_calls(one.call->stack);
  if (one.call->purpose != 0 || calls.empty()) return reason;
  const std::vector<Guard> guards = ControlFlow(one.process().code, calls.back()).guards(calls.back().line, {});
  if (!guards.empty() && guards[0].dependence().on_gradient)
    reason.test_of_gradient = Fork{branch_from(one.process(), calls.back(), guards), other.ranks};
  return reason;
}

SameLine difference_in(Mismatch::Type type, const RankGroup& one, const RankGroup& other) {
  const Process& process = one.process();
  if (type == Mismatch::Type::Unanswered) return SameLine::Order;
  if (one.call->peer != other.call->peer) return SameLine::Root;
  if (process.trace.text(one.call->op) != other.process().trace.text(other.call->op)) return SameLine::Op;
  if (element_type(process, *one.call) == element_type(other.process(), *other.call)) return SameLine::Size;
  const Call call = process.code.own_call(one.call->stack);
  return ControlFlow(process.code, call).loops_around(call.line).empty() ? SameLine::Type : SameLine::TypeInLoop;
}

// A library's helper sends whatever it is given. If the tensor comes from outside that package, its caller decided.
StackId call_that_hands_over(const Process& process, const Collective& collective) {
  constexpr int kMostCopiesFollowed = 8;
  const std::vector<Call> calls = process.code.own_calls(collective.stack);
  const std::string_view package = calls.empty() ? "" : package_of(calls.back().file);
  const auto caller =
      std::find_if(calls.rbegin(), calls.rend(), [&](const Call& each) { return package_of(each.file) != package; });
  if (package.empty() || caller == calls.rend() || collective.payload != 0) return collective.stack;
  Making making{collective.ordinal, process.event_at(collective.ordinal)};
  for (int copies = 0; copies < kMostCopiesFollowed && !making.op.inputs.empty(); ++copies) {
    making = making_of(process, making.op.inputs[0].id, making.ordinal);
    if (std::ranges::count(process.code.calls(making.op.stack), caller->stack, &Call::stack) == 0) return caller->stack;
  }
  return collective.stack;
}

// Compares the two largest groups of ranks.
class ReasonSearch {
 public:
  ReasonSearch(const Job& job, MismatchedCalls& fault)
      : job_(job), fault_(fault), number_(fault.mismatch.number), caller_(fault.caller), skipper_(fault.skipper) {}

  // Also settles who is the caller, and the step.
  std::optional<Reason> find() {
    const RankGroup &one = fault_.groups[0], &other = fault_.groups[1];
    const bool is_transfer = fault_.mismatch.channel->is_point_to_point;
    if (is_transfer && fault_.mismatch.type == Mismatch::Type::Different) return unequal_transfer();
    if (is_same_call(one, other)) {
      const std::vector<std::string> disputed = parameters_in_dispute(one, other, true);
      if (disputed.empty()) {
        fault_.handed_over_at = call_that_hands_over(other.process(), *other.call);
        return difference_in(fault_.mismatch.type, one, other);
      }
      return different_parameters(job_, disputed, one, other);
    }
    if (std::optional<Reason> reason = is_transfer ? missing_partner() : std::nullopt) return reason;
    for (const auto search : {&ReasonSearch::empty_backward, &ReasonSearch::skipped_by_scaler}) {
      for (const bool first_calls : {true, false}) {
        choose_caller(first_calls);
        if (std::optional<Reason> reason = caller_.call != nullptr ? (this->*search)() : std::nullopt) {
          fault_.step = caller_.call->step;
          return reason;
        }
      }
    }
    const Parting parting = find_parting(side_of(one), side_of(other));
    choose_caller(parting.first_is_runner);
    if (caller_.call == nullptr) return std::nullopt;
    fault_.step = caller_.call->step;
    fault_.held_for_caller = parting.branch.held_for_runner;
    if (parting.type == Parting::Type::Branch || is_new_forward(caller_)) return guarded_call(parting.branch);
    if (std::optional<Reason> reason = uneven_entries(parting.branch)) return reason;
    return uneven_rounds(parting);
  }

 private:
  void choose_caller(bool is_first) {
    fault_.caller = fault_.groups[is_first ? 0 : 1];
    fault_.skipper = fault_.groups[is_first ? 1 : 0];
  }

  Side side_of(const RankGroup& group) const {
    return {stretch_to(*group.lane, number_, group.call), made_call_before(group, group)};
  }

  const Collective* previous_call(const RankGroup& group) const {
    return number_ > 0 ? group.lane->call_number(number_ - 1) : nullptr;
  }

  Ordinal skipper_end() const {
    return skipper_.call != nullptr ? skipper_.call->ordinal : skipper_.process().trace.end();
  }

  const std::vector<int>& fewer_ranks() const {
    return caller_.ranks.size() < skipper_.ranks.size() ? caller_.ranks : skipper_.ranks;
  }

  Reason unequal_transfer() const {
    const std::vector<RankGroup>& groups = fault_.groups;
    const bool first_sends = ops::has(groups[0].process().trace.text(groups[0].call->op), ops::Sends);
    const RankGroup &sender = groups[first_sends ? 0 : 1], &receiver = groups[first_sends ? 1 : 0];
    const Collective* usual = previous_call(receiver);
    return UnequalTransfer{usual != nullptr && usual->bytes == receiver.call->bytes ? sender : receiver};
  }

  // A send and its receive lie on different sides of a condition anyway. What counts is why the usual partner failed.
  std::optional<Reason> missing_partner() {
    choose_caller(fault_.groups[0].lane->count() > number_);
    const Collective* usual = previous_call(skipper_);
    if (usual == nullptr) return std::nullopt;
    const Process& process = skipper_.process();
    const Branch branch = find_branch(process, usual->stack, Coverage(process, usual->ordinal + 1, skipper_end()));
    if (!branch.guard || (branch.guard->dependence().on_rank && skipper_.call == nullptr)) return std::nullopt;
    return MissingPartner{usual, Fork{branch, skipper_.ranks}};
  }

  // The skipper did call backward, but on a loss that reached no parameter, and went on to its next call.
  std::optional<Reason> empty_backward() const {
    if (skipper_.call == nullptr || !is_in_backward(*caller_.call)) return std::nullopt;
    const std::optional<Skip> skip = find_empty_backward(*caller_.lane, *skipper_.lane);
    if (!skip || skip->number != number_) return std::nullopt;
    return SkippedStep{Fork{skip->branch, skipper_.ranks}};
  }

  // A scaler looks only at this rank's gradients, and leaves out the optimizer's step with any collectives in it.
  std::optional<Reason> skipped_by_scaler() const {
    if (!caller_.process().code.has_frame(caller_.call->stack, FrameRole::GradScaler)) return std::nullopt;
    const Process& process = skipper_.process();
    const Stretch stretch = stretch_to(*skipper_.lane, number_, skipper_.call);
    StackId asked = 0;
    bool stepped = false;
    process.trace.visit(stretch.first, stretch.last, [&](Ordinal, const Event& event) {
      stepped = stepped || event.kind == Kind::Step;
      const bool reads_number = event.kind == Kind::Op && ops::has(process.trace.text(event.name), ops::GivesNumber);
      if (asked == 0 && reads_number && process.code.is_inside(event.stack, FrameRole::GradScaler)) asked = event.stack;
    });
    if (asked == 0 || stepped) return std::nullopt;
    return SkippedByScaler{asked};
  }

  std::optional<Reason> uneven_entries(const Branch& loop) const {
    if (!is_guarded_by(loop, Guard::Type::Loop) || is_part_of_training(*caller_.call)) return std::nullopt;
    const std::optional<Branch> entry =
        find_uneven_entries(caller_.process(), *caller_.call, *loop.guard, skipper_.process(), skipper_end());
    if (!entry) return std::nullopt;
    return UnevenEntries{loop.site, Fork{*entry, fewer_ranks()}};
  }

  Reason uneven_rounds(const Parting& parting) {
    std::optional<Skip> skip = find_empty_backward(*caller_.lane, *skipper_.lane);
    if (!skip) skip = find_earlier_skip(*caller_.lane, *skipper_.lane, number_);
    if (!skip && parting.type == Parting::Type::DroppedRound) skip = Skip{parting.branch, number_};
    const bool trains = is_part_of_training(*caller_.call);
    if (skip && trains) {
      if (const Collective* call = caller_.lane->call_number(skip->number)) fault_.step = call->step;
      return SkippedStep{.fork = Fork{skip->branch, skipper_.ranks}, .trained_on = true};
    }
    const Branch& branch = skip ? skip->branch : parting.branch;
    const Fork fork = Fork{branch, fewer_ranks()};
    if (!is_guarded_by(branch, Guard::Type::Loop)) return UnevenRounds{UnevenRounds::Of::LoopLeftEarly, fork};
    if (is_in_model(*branch.guard)) return UnevenRounds{UnevenRounds::Of::LoopInModel, fork};
    if (!trains && branch.guard->header->type == Statement::Type::While)
      return UnevenRounds{UnevenRounds::Of::WhileLoop, fork};
    return UnevenRounds{trains ? UnevenRounds::Of::TrainingLoop : UnevenRounds::Of::OtherLoop, fork};
  }

  Reason guarded_call(const Branch& branch) const {
    const Collective& call = *caller_.call;
    const bool blames_skipper = skipper_.ranks.size() != caller_.ranks.size()
                                    ? skipper_.ranks.size() < caller_.ranks.size()
                                    : made_call_before(skipper_, caller_);
    const Fork fork = Fork{branch, blames_skipper ? skipper_.ranks : caller_.ranks};
    const bool is_jump = is_guarded_by(branch, Guard::Type::Jump);
    const bool both_carry_parameters = call.payload != 0 && skipper_.call != nullptr && skipper_.call->payload != 0;
    if (!is_in_backward(call) && both_carry_parameters && (!is_jump || is_in_model(*branch.guard))) {
      return GuardedCall{
          GuardedCall::Of::ShardedModule, fork, blames_skipper, {}, parameters_in_dispute(caller_, skipper_, false)};
    }
    const bool passes_over_step = is_in_backward(call) || (is_jump && call.payload != 0);
    if (blames_skipper && passes_over_step) return SkippedStep{fork};
    if (!blames_skipper && is_buffer_broadcast(caller_.process(), call))
      return GuardedCall{GuardedCall::Of::DdpBuffers, fork, blames_skipper};
    return GuardedCall{GuardedCall::Of::Program, fork, blames_skipper,
                       branch.guard ? branch.guard->dependence() : Dependence{}};
  }

  const Job& job_;
  MismatchedCalls& fault_;
  uint64_t number_;
  const RankGroup &caller_, &skipper_;
};

}  // namespace
}  // namespace divergence

std::optional<MismatchedCalls> explain_mismatch(const Job& job, const Mismatch& mismatch, const Waits& waits) {
  MismatchedCalls fault{mismatch, rank_groups_at(*mismatch.channel, mismatch.number, waits)};
  if (fault.groups.size() > 1 && !mismatch.channel->is_point_to_point) {
    fault.mismatch.number = first_of_different_lines(*fault.groups[0].lane, *fault.groups[1].lane, mismatch.number);
    fault.groups = rank_groups_at(*mismatch.channel, fault.mismatch.number, waits);
  }
  if (fault.groups.size() < 2) return std::nullopt;
  for (const RankGroup& group : fault.groups) {
    if (group.call != nullptr) fault.step = group.call->step;
  }
  std::optional<divergence::Reason> reason = divergence::ReasonSearch(job, fault).find();
  if (!reason) return std::nullopt;
  fault.reason = std::move(*reason);
  return fault;
}

}  // namespace gradblame
