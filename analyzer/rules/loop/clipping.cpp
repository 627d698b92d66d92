// Clipping works only between backward and the step, on unscaled gradients, and by the norm of all of them. A clip is
// known by what it does: it changes a gradient in place, by a factor that is no constant, or entry by entry.
#include <cmath>

#include "analyzer/advice/faults/clipping.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/parts.h"

namespace gradblame {
namespace {

using ledger::AuditedStep;
using ledger::Change;
using ledger::SteppedGradient;
using Reason = WrongClip::Reason;

constexpr double kLeastLossScale = 64, kSameFactor = 5e-3;

bool may_be_clip(const Change& change) {
  const bool keeps_direction = change.is_scaling() && change.factor > 0 && !change.divides_by_count();
  return change.stack != 0 && change.before.has_values() && change.after.has_values() &&
         ((keeps_direction && change.has_factor()) || (change.kind == Change::Kind::NotLinear && change.is_in_place));
}

// A sketch's length only estimates the gradient's, so an entrywise clip that hardly binds may seem to lengthen it.
bool shortens(const Change& change) {
  constexpr double kMostSeeming = 1.1;
  return may_be_clip(change) && change.factor < (change.is_scaling() ? 1 : kMostSeeming);
}

template <class Test>
bool has_op_between(const Process& process, Ordinal first, Ordinal last, Test test) {
  bool found = false;
  process.trace.visit(first, last - 1,
                      [&](Ordinal, const Event& event) { found = found || (event.kind == Kind::Op && test(event)); });
  return found;
}

bool builds_graph(const Event& op) {
  return !op.has(flag::kGradOff) && !op.outputs.empty() && op.outputs[0].has(Operand::kRequiresGrad);
}

// Those by which a line scaled the step's gradients, each once.
std::vector<double> factors_at(const AuditedStep& step, StackId line) {
  std::vector<double> factors;
  for (const SteppedGradient& gradient : step.gradients) {
    for (const Change& change : gradient.changes) {
      if (change.stack != line || !change.is_scaling() || !change.before.has_values()) continue;
      const double factor = change.has_factor() ? change.factor : 1;
      const auto is_same = [&](double each) {
        return std::abs(each / factor - 1) < std::max(kSameFactor, change.after.tolerance());
      };
      if (std::ranges::none_of(factors, is_same)) factors.push_back(factor);
    }
  }
  return factors;
}

class ClipFinder {
 public:
  ClipFinder(const ledger::ProcessAudits& audits, const Process& process) : audits_(audits), process_(process) {
    for (const AuditedStep& step : audits.steps) {
      for (const SteppedGradient& gradient : step.gradients) {
        for (const Change& change : gradient.changes) {
          if (change.is_on_path && !change.is_spent) working_.insert(change.stack);
          if (change.is_on_path && shortens(change)) shortening_.insert(change.stack);
        }
      }
    }
  }

  // A clip that does not bind shows nothing, so only the steps in which one does count.
  Sightings<WrongClip> operator()(const AuditedStep& step) const {
    std::map<StackId, WrongClip> found;
    for (const SteppedGradient& gradient : step.gradients) {
      for (const Change& change : gradient.changes) {
        if (!may_be_clip(change) || found.contains(change.stack)) continue;
        if (const std::optional<Reason> reason = fault_of(step, gradient, change))
          found.try_emplace(change.stack, WrongClip{*reason, change.stack, change.factor});
      }
    }
    return found.empty() ? std::nullopt : std::optional(std::move(found));
  }

 private:
  std::optional<Reason> fault_of(const AuditedStep& step, const SteppedGradient& gradient, const Change& change) const {
    if (change.is_spent) {
      if (change.is_used || !shortens(change) || working_.contains(change.stack)) return std::nullopt;
      return has_op_between(process_, step.begin, change.at, builds_graph) ? Reason::BeforeBackward : Reason::AfterStep;
    }
    if (!change.is_on_path || gradient.arrivals.empty()) return std::nullopt;
    if (shortens(change))
      return is_still_scaled(step, gradient, change) ? std::optional(Reason::StillScaled) : std::nullopt;
    return how_it_lengthens(step, gradient, change);
  }

  // The factor of the loss that a later write, or a fused optimizer, takes out again; 0 if there is none.
  double scale_undone_after(const SteppedGradient& gradient, const Change& clip) const {
    constexpr double kSameScale = 0.05;
    double of_loss = 0;
    for (const ledger::LossOp& op : audits_.backward(gradient.arrivals.back().backward).loss_ops) {
      if (!op.is_reduction && ops::has(op.op, ops::Product)) of_loss = std::max(of_loss, op.inner / op.outer);
    }
    for (const Change& each : gradient.changes) {
      const bool unscales = ops::has(each.op, ops::Unscales) || std::abs(each.factor * of_loss - 1) < kSameScale;
      if (each.is_on_path && each.is_scaling() && unscales) return each.at > clip.at ? 1 / each.factor : 0;
    }
    return process_.scaler_updates > 0 ? of_loss : 0;
  }

  // A limit that was multiplied by the scale is right, and then leaves far more than one part in the scale.
  bool is_still_scaled(const AuditedStep& step, const SteppedGradient& gradient, const Change& clip) const {
    constexpr double kClearlyShorter = 0.5;
    const double scale = scale_undone_after(gradient, clip);
    if (scale < kLeastLossScale || clip.factor > kClearlyShorter) return false;
    // A division by the number of tokens shortens as much, and looks at no gradient first.
    const auto sums_up = [&](const Event& op) {
      const std::string_view name = process_.trace.text(op.name);
      return ops::has(name, ops::Norm) || ops::has(name, ops::Statistic) || ops::has(name, ops::SumsUp);
    };
    const Ordinal backward = process_.backwards[gradient.arrivals.back().backward].end;
    if (clip.is_scaling() && !has_op_between(process_, backward, clip.at, sums_up)) return false;
    const auto asks_scaler = [&](const Event& op) {
      return ops::has(process_.trace.text(op.name), ops::GivesNumber) &&
             process_.code.has_frame(op.stack, FrameRole::GradScaler);
    };
    return clip.factor * std::sqrt(scale) < 1 || (process_.scaler_updates > 0 && clip.is_scaling() &&
                                                  !has_op_between(process_, step.begin, clip.at, asks_scaler));
  }

  // With a bound on its factor, a line that never shortens is a clip in reverse. Without one, it may normalise.
  std::optional<Reason> how_it_lengthens(const AuditedStep& step, const SteppedGradient& gradient,
                                         const Change& change) const {
    const Ordinal backward = process_.backwards[gradient.arrivals.back().backward].end;
    if (!change.is_scaling() || shortening_.contains(change.stack) || backward == 0 || backward > change.at ||
        !audits_.backward(gradient.arrivals.back().backward).is_read || factors_at(step, change.stack).size() != 1)
      return std::nullopt;
    const auto is_bound = [&](const Event& op) {
      return ops::has(process_.trace.text(op.name), ops::Bounds) &&
             !process_.code.is_inside(op.stack, FrameRole::Clipping);
    };
    const auto leaves_as_is = [&](const AuditedStep& other) {
      const std::vector<double> factors = factors_at(other, change.stack);
      return other.step->optimizer == step.step->optimizer && (factors.empty() || factors == std::vector{1.0});
    };
    const bool is_bounded =
        has_op_between(process_, backward, change.at, is_bound) || std::ranges::any_of(audits_.steps, leaves_as_is);
    return is_bounded ? Reason::Lengthens : Reason::LengthensAlways;
  }

  const ledger::ProcessAudits& audits_;
  const Process& process_;
  std::set<StackId> working_, shortening_;  // The lines that change what is then applied, and those that shorten it.
};

// A line that runs after a step belongs to that one, and shows in the audit of the next.
uint64_t first_late_run(const AuditedSteps& steps, const WrongClip& fault) {
  const auto is_there = [&](const SteppedGradient& each) {
    return std::ranges::count(each.changes, fault.stack, &Change::stack) > 0;
  };
  const auto first = std::ranges::find_if(
      steps, [&](const AuditedStep* each) { return std::ranges::any_of(each->gradients, is_there); });
  if (first - steps.begin() < 2) return 0;
  const uint64_t step = (*first)->first_step_like_it();
  return fault.reason == Reason::AfterStep ? step - 1 : step;
}

// By line, the one factor by which it scaled this rank's shards.
std::map<std::string, WrongClip> factors_of_shards(const AuditedStep& rank) {
  std::set<StackId> lines;
  for (const SteppedGradient& gradient : rank.gradients) {
    for (const Change& change : gradient.changes) {
      if (gradient.has(trace::audit_flag::kShard) && change.is_on_path && change.is_scaling())
        lines.insert(change.stack);
    }
  }
  std::map<std::string, WrongClip> found;
  for (const StackId line : lines) {
    if (const std::vector<double> factors = factors_at(rank, line); line != 0 && factors.size() == 1)
      found.try_emplace(rank.process->code.line_key(line), WrongClip{Reason::PerShard, line, factors[0], rank.process});
  }
  return found;
}

// Stages of a pipeline hold other parameters, and are not shards of each other.
bool hold_same_parameters(const AuditedStep& one, const AuditedStep& other) {
  return one.process->names(one.process->list(one.step->trainable)) ==
         other.process->names(other.process->list(other.step->trainable));
}

Sightings<WrongClip, std::string> clips_by_shard(const ledger::JointStep& step) {
  std::map<std::string, WrongClip> found;
  const std::map<std::string, WrongClip> first = factors_of_shards(*step.ranks[0]);
  for (const AuditedStep* rank : std::span(step.ranks).subspan(1)) {
    if (first.empty() || !hold_same_parameters(*step.ranks[0], *rank)) continue;
    for (const auto& [line, clip] : factors_of_shards(*rank)) {
      if (!first.contains(line) || std::abs(clip.factor / first.at(line).factor - 1) < kSameFactor) continue;
      found.try_emplace(line, first.at(line)).first->second.others_factor = clip.factor;
    }
  }
  return found.empty() ? std::nullopt : std::optional(std::move(found));
}

}  // namespace

void find_wrong_clips(const ledger::ProcessAudits& audits, const Process& process, RuleResult& result) {
  const ClipFinder finder(audits, process);
  for (const AuditedSteps& steps : by_optimizer(audits)) {
    for (const Habit<WrongClip>& habit : find_habits(steps, std::cref(finder))) {
      const auto differs = [&](const WrongClip& each) {
        return std::abs(each.factor / habit.first().factor - 1) > ledger::kWideTolerance;
      };
      // A constant factor is no clip.
      if (std::ranges::none_of(habit.sightings, differs)) continue;
      WrongClip fault = habit.first();
      fault.late_step = first_late_run(steps, fault);
      result.add(process, describe(process, fault));
    }
  }
}

void find_clips_by_shard(const JointSteps& steps, RuleResult& result) {
  for (const Habit<WrongClip>& habit : find_habits(steps, clips_by_shard)) {
    Finding finding = describe(*habit.first().process, habit.first());
    finding.cause.ranks = finding.ranks = steps[0]->rank_numbers();
    result.add(*habit.first().process, std::move(finding));
  }
}

}  // namespace gradblame
