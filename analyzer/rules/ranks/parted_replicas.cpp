#include "analyzer/rules/ranks/parted_replicas.h"

#include "analyzer/advice/faults/parted_replicas.h"
#include "analyzer/collectives/alignment.h"
#include "analyzer/lore/ops.h"
#include "analyzer/rules/loop/habits.h"
#include "analyzer/rules/ranks/hand_exchanges.h"

namespace gradblame {
namespace {

using ledger::AuditedStep;
using ledger::Change;
using ledger::Disagreement;
using ledger::Sketch;
using ledger::SteppedGradient;
using Parting = PartedReplicas::Reason;

// The calls among several ranks from the optimizer's previous step to this one.
std::vector<const Collective*> calls_in(const AuditedStep& step) {
  const Process& process = *step.process;
  std::vector<const Collective*> calls;
  const auto all = process.collectives_in(step.begin, step.step->ordinal);
  for (auto call = all.begin(); call != all.end(); ++call) {
    if (is_among_ranks(process, *call)) calls.push_back(call.pin());
  }
  return calls;
}

// When the gradient last had this value on its way to the step: the index of the next change. Nothing if it never had.
std::optional<size_t> last_with(const SteppedGradient& gradient, const Sketch& value) {
  const auto is_it = [&](const Sketch& each) { return each.is_telling() && is_near(each, value, each.tolerance()); };
  if (is_it(gradient.applied)) return gradient.changes.size();
  for (size_t index = gradient.changes.size(); index-- > 0;) {
    if (gradient.changes[index].is_on_path && is_it(gradient.changes[index].after)) return index + 1;
    if (gradient.changes[index].is_on_path && is_it(gradient.changes[index].before)) return index;
  }
  return std::nullopt;
}

// Where the two were last the same, as an index into each one's changes.
std::optional<std::array<size_t, 2>> last_agreement(const Disagreement& disagreement) {
  const auto [one, other] = disagreement.gradients;
  std::vector<const Sketch*> values{&one->applied};
  for (auto change = one->changes.rbegin(); change != one->changes.rend(); ++change) {
    if (change->is_on_path) values.insert(values.end(), {&change->after, &change->before});
  }
  for (const Sketch* value : values) {
    const std::optional<size_t> ones = last_with(*one, *value), others = last_with(*other, *value);
    if (ones && others) return std::array{*ones, *others};
  }
  return std::nullopt;
}

// What first changed this rank's gradient from `from` on.
std::optional<PartedReplicas> first_change(const AuditedStep& rank, const SteppedGradient& gradient, size_t from) {
  const Process& process = *rank.process;
  const auto has_effect = [](const Change& each) {
    return each.is_on_path && each.kind != Change::Kind::Assigned && (!each.is_scaling() || each.has_factor());
  };
  const auto change =
      std::find_if(gradient.changes.begin() + static_cast<ptrdiff_t>(from), gradient.changes.end(), has_effect);
  const Sketch& next = change != gradient.changes.end() ? change->before : gradient.applied;
  if (from > 0 && !is_near(next, gradient.changes[from - 1].after, next.tolerance())) {
    for (const ledger::Arrival& each : gradient.arrivals) {
      const Backward& backward = process.backwards[each.backward];
      if (backward.begin >= gradient.changes[from - 1].at)
        return PartedReplicas{Parting::BackwardLater, &process, backward.stack};
    }
  }
  if (change == gradient.changes.end() || change->stack == 0 || change->kind == Change::Kind::InBackward)
    return std::nullopt;
  return PartedReplicas{change->kind == Change::Kind::Added ? Parting::AddedLater : Parting::Rewritten, &process,
                        change->stack};
}

class ReplicaJudge {
 public:
  void note_averaged(const ledger::JointStep& step) {
    for (const ledger::Account& account : step.accounts) {
      if (!account.mixes_ranks() || account.ranks.size() < 2) continue;
      for (const ParameterId id : account.parameters) {
        for (const Change& each : account.ranks[0]->gradient_of(id)->changes) {
          if (each.is_on_path && each.kind == Change::Kind::Exchanged)
            averaged_at_.try_emplace({&account.process(), id}, each.stack);
        }
      }
    }
  }

  std::optional<PartedReplicas> judge(const Disagreement& disagreement) {
    const AuditedStep& rank = *disagreement.ranks[0];
    const Process& process = *rank.process;
    const auto is_by_optimizer = [&](const Collective* call) {
      return process.code.has_frame(call->stack, FrameRole::OptimizerStep) && (call->flags & flag::kInBackward) == 0;
    };
    const std::vector<const Collective*> calls = calls_in(rank);
    if (!start_alike(disagreement) || std::ranges::any_of(calls, is_by_optimizer)) return std::nullopt;
    std::optional<PartedReplicas> fault = calls.empty() ? std::nullopt : after_agreement(disagreement);
    if (!fault) fault = without_agreement(disagreement, calls);
    if (!fault || rejoin(process, disagreement.gradients[0]->id)) return std::nullopt;
    const size_t side = fault->process == &process ? 0 : 1;
    fault->step = disagreement.ranks.at(side)->step;
    fault->id = disagreement.gradients.at(side)->id;
    fault->ranks = {process.rank, disagreement.ranks[1]->process->rank};
    if (fault->culprits.empty()) fault->culprits = fault->ranks;
    return fault;
  }

 private:
  // Else they are shards or experts that share a name.
  static bool start_alike(const Disagreement& disagreement) {
    const auto digest = [&](size_t side) {
      return disagreement.ranks.at(side)->process->parameters[disagreement.gradients.at(side)->id].values.digest;
    };
    return digest(0) != 0 && digest(0) == digest(1);
  }

  // As in local SGD, which averages the weights now and then.
  bool rejoin(const Process& process, ParameterId id) {
    const auto [known, is_new] = exchanged_weights_.try_emplace(&process);
    if (is_new) known->second = exchanged_by_hand(process, process.steps[0].ordinal, Exchanged::Weights);
    return known->second[id];
  }

  static std::optional<PartedReplicas> after_agreement(const Disagreement& disagreement) {
    const std::optional<std::array<size_t, 2>> agreement = last_agreement(disagreement);
    if (!agreement) return std::nullopt;
    const auto change_on = [&](size_t side) {
      return first_change(*disagreement.ranks.at(side), *disagreement.gradients.at(side), agreement->at(side));
    };
    std::optional<PartedReplicas> one = change_on(0), other = change_on(1);
    if (one && other) return one;
    std::optional<PartedReplicas> only = one ? one : other;
    if (only) only->culprits = {only->process->rank};
    return only;
  }

  std::optional<PartedReplicas> without_agreement(const Disagreement& disagreement,
                                                  const std::vector<const Collective*>& calls) {
    const SteppedGradient& gradient = *disagreement.gradients[0];
    const Process& process = *disagreement.ranks[0]->process;
    const Parameter& parameter = process.parameters[gradient.id];
    if (gradient.account == nullptr || !gradient.account->is_linear || parameter.wrap != kNone || parameter.is_sharded)
      return std::nullopt;
    if (gradient.account->ranks.size() == 1 && gradient.account->mixes_ranks() && !calls.empty())
      return PartedReplicas{Parting::PartlyAveraged, &process,
                            (*std::max_element(calls.rbegin(), calls.rend(), has_fewer_bytes))->stack};
    const auto sums = [](const Change& each) {
      return each.kind == Change::Kind::Exchanged && ops::has(each.op, ops::AllReduces);
    };
    if (const auto sum = std::ranges::find_if(gradient.changes, sums);
        sum != gradient.changes.end() && !calls.empty()) {
      const bool is_unused =
          std::ranges::none_of(gradient.changes, [&](const Change& each) { return sums(each) && each.is_used; });
      if (is_unused && sum->before.is_telling()) return PartedReplicas{Parting::ResultUnused, &process, sum->stack};
    }
    if (const auto earlier = averaged_at_.find({&process, gradient.id});
        earlier != averaged_at_.end() && !gradient.account->mixes_ranks())
      return PartedReplicas{Parting::AveragedOnlySometimes, &process, earlier->second};
    return beside_shards(disagreement, calls);
  }

  static bool has_fewer_bytes(const Collective* one, const Collective* other) { return one->bytes < other->bytes; }

  // Under tensor parallelism a replicated parameter may see only this rank's heads or tokens.
  std::optional<PartedReplicas> beside_shards(const Disagreement& disagreement,
                                              const std::vector<const Collective*>& calls) const {
    const AuditedStep& rank = *disagreement.ranks[0];
    const Process& process = *rank.process;
    const auto has_call = [&](ops::Property property) {
      return std::ranges::any_of(
          calls, [&](const Collective* call) { return ops::has(process.trace.text(call->op), property); });
    };
    const auto is_split = [&](const SteppedGradient& each) {
      return each.has(trace::audit_flag::kShard) && !process.parameters[each.id].is_sharded &&
             each.has(trace::audit_flag::kDistributed);
    };
    const bool is_declared = disagreement.gradients[0]->has(trace::audit_flag::kDistributed);
    const bool has_declared_shards = std::ranges::any_of(rank.gradients, is_split);
    if (!is_declared && (calls.empty() || has_call(ops::Sends) || has_call(ops::Receives))) return std::nullopt;
    const Parameter& parameter = process.parameters[disagreement.gradients[0]->id];
    const auto [same, other] = siblings_of(disagreement, parameter.module);
    const bool splits_by_hand = std::ranges::any_of(calls, is_in_model) && siblings_of(disagreement, 0).other;
    if (!is_declared && (other || (!has_declared_shards && !splits_by_hand))) return std::nullopt;
    // A constant start, as of a norm's weight, is the same for shards and experts too.
    const bool is_certain = is_declared || ((has_declared_shards || same) && !has_call(ops::AllToAll));
    const StackId made = process.module(parameter.module).built_at;
    return PartedReplicas{is_certain ? Parting::NeverAveraged : Parting::MayBeLocal, &process,
                          process.code.location(made) != 0 ? made : parameter.declared_at};
  }

  static bool is_in_model(const Collective* call) {
    return call->purpose == 0 && call->payload == 0 && (call->flags & (flag::kInBackward | flag::kInFunction)) != 0;
  }

  // Whether a matrix of the module, or of any with 0, starts the same on both ranks, and whether one starts otherwise.
  struct Starts {
    bool same = false, other = false;
  };
  static Starts siblings_of(const Disagreement& disagreement, ModuleId module) {
    const Process &one = *disagreement.ranks[0]->process, &another = *disagreement.ranks[1]->process;
    Starts starts;
    for (const Parameter& own : one.parameters) {
      const std::optional<ParameterId> twin = another.parameter_named(own.name);
      if (!twin || !own.is_matrix() || own.values.digest == 0 || own.gradients == 0 ||
          (module != 0 && own.module != module))
        continue;
      const bool is_same = another.parameters[*twin].values.digest == own.values.digest;
      starts.other |= !is_same;
      starts.same |= is_same && (own.values.first_classes & Operand::kZero) == 0;
    }
    return starts;
  }

  std::map<std::pair<const Process*, ParameterId>, StackId> averaged_at_;
  std::map<const Process*, std::vector<bool>> exchanged_weights_;
};

// Rounding alone makes up a gradient whose true value is zero, such as that of a bias before a softmax.
bool is_only_rounding(const Disagreement& disagreement) {
  constexpr double kOfLongest = 1e-5;
  double longest = 0;
  for (const SteppedGradient& each : disagreement.ranks[0]->gradients) {
    if (each.applied.is_usable()) longest = std::max(longest, each.applied.length());
  }
  return disagreement.gradients[0]->applied.length() < kOfLongest * longest;
}

}  // namespace

RuleResult find_parted_replicas(const Job& job, const std::set<std::string>& known) {
  RuleResult result;
  if (job.processes.size() < 2 || !why_no_ledger(job).empty()) return result;
  const ledger::JobLedger& ledger = ledger::ledger_of(job);
  ReplicaJudge judge;
  for (const ledger::JointStep& step : ledger.steps()) judge.note_averaged(step);
  // Once the weights have parted, all that is computed from them differs too.
  for (const ledger::JointStep& step : ledger.steps()) {
    for (const Disagreement& each : step.disagreements) {
      const std::string& name = each.ranks[0]->process->parameters[each.gradients[0]->id].name;
      if (known.contains(name) || is_only_rounding(each)) continue;
      if (const std::optional<PartedReplicas> fault = judge.judge(each))
        result.add_about_parameters(*fault->process, describe(*fault), {.stop_by_step = fault->step->step});
    }
    if (!result.faults.empty()) break;
  }
  return result;
}

}  // namespace gradblame
