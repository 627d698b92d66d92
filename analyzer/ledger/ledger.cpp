#include "analyzer/ledger/ledger.h"

#include <cmath>

#include "analyzer/ledger/fit.h"
#include "analyzer/model/parallel.h"

namespace gradblame::ledger {
namespace {

constexpr double kLeastShare = 0.02;  // Of the largest coefficient.
// Where every rank applies another gradient, a few of them show whose went into it.
constexpr size_t kMostFittedToAllRanks = 4;
constexpr size_t kMostBytesRead = 32 << 20;  // Of all ranks' audits. In memory they take several times that.

// One rank's gradient of one parameter.
struct Replica {
  const AuditedStep* rank;
  SteppedGradient* gradient;
};
using Replicas = std::vector<Replica>;

// A whole gradient that some ranks applied.
struct Sum {
  Replicas appliers;
  const Replicas* all;
  Equation equation{};
};

using ColumnKey = std::pair<const AuditedStep*, uint32_t>;

class Accountant {
 public:
  Accountant(JointStep& step, const std::vector<AuditedStep*>& ranks) : step_(step) {
    std::map<std::pair<std::string_view, std::string_view>, Replicas> by_name;
    for (AuditedStep* rank : ranks) {
      for (SteppedGradient& gradient : rank->gradients) {
        const Parameter& parameter = rank->process->parameters[gradient.id];
        by_name[{parameter.name, parameter.shape}].push_back({rank, &gradient});
      }
    }
    for (const auto& [name, replicas] : by_name) add_sums(replicas);
    std::vector<Sum*> all;
    for (Sum& each : sums_) all.push_back(&each);
    std::vector<Sum*> rest = settle(all, false);
    std::map<const Replicas*, size_t> tried;
    const auto wider = std::stable_partition(rest.begin(), rest.end(), [&](const Sum* each) {
      return each->appliers.size() == each->all->size() || ++tried[each->all] > kMostFittedToAllRanks;
    });
    std::vector<Sum*> unexplained(rest.begin(), wider);
    std::ranges::copy(settle({wider, rest.end()}, true), std::back_inserter(unexplained));
    for (const auto& [key, cohort] : cohorts_of(unexplained, false)) open_account(cohort, key.second, std::nullopt);
  }

 private:
  using Cohorts = std::map<std::pair<std::vector<const AuditedStep*>, std::vector<ColumnKey>>, std::vector<Sum*>>;

  void add_sums(const Replicas& replicas) {
    const auto is_part = [](const Replica& each) {
      return each.gradient->has(trace::audit_flag::kShard | trace::audit_flag::kPartial);
    };
    std::ranges::any_of(replicas, is_part) ? add_parts(replicas) : add_wholes(replicas);
  }

  void add_wholes(const Replicas& replicas) {
    const size_t first = sums_.size();
    for (const Replica& replica : replicas) {
      const SteppedGradient& own = *replica.gradient;
      if (!own.applied.has_values()) continue;
      const auto same = std::find_if(sums_.begin() + static_cast<ptrdiff_t>(first), sums_.end(), [&](const Sum& each) {
        return is_near(each.equation.applied, own.applied, kReplicaTolerance);
      });
      if (same != sums_.end()) {
        same->appliers.push_back(replica);
        continue;
      }
      if (sums_.size() > first) add_disagreement(sums_[first].appliers[0], replica);
      sums_.push_back({{replica}, &replicas, {own.applied, own.carried, {}}});
    }
  }

  void add_parts(const Replicas& replicas) {
    Sum sum{replicas, &replicas, {Sketch::zero(), Sketch::zero(), {}}};
    std::map<uint64_t, Replica> by_part;
    for (const Replica& replica : replicas) {
      const SteppedGradient& own = *replica.gradient;
      if (!own.applied.is_usable()) continue;
      const auto [first, is_new] = by_part.try_emplace(own.part, replica);
      if (is_new || own.has(trace::audit_flag::kPartial)) {
        sum.equation.applied += own.applied;
        sum.equation.carried += own.carried;
      } else if (!is_near(first->second.gradient->applied, own.applied, kReplicaTolerance)) {
        add_disagreement(first->second, replica);
      }
    }
    if (sum.equation.applied.has_values()) sums_.push_back(std::move(sum));
  }

  void add_disagreement(const Replica& one, const Replica& other) {
    step_.disagreements.push_back({{one.rank, other.rank}, {one.gradient, other.gradient}});
  }

  // Fills in the arrivals. One that is not finite cannot be in a finite sum, as after a scaler's overflow.
  static Cohorts cohorts_of(const std::vector<Sum*>& sums, bool of_all_ranks) {
    Cohorts cohorts;
    for (Sum* sum : sums) {
      Cohorts::key_type key;
      for (const Replica& each : sum->appliers) key.first.push_back(each.rank);
      sum->equation.arrivals.clear();
      for (const Replica& each : of_all_ranks ? *sum->all : sum->appliers) {
        for (const Arrival& arrival : each.gradient->arrivals) {
          if (!arrival.sketch.is_usable()) continue;
          key.second.emplace_back(each.rank, arrival.backward);
          sum->equation.arrivals.push_back(&arrival.sketch);
        }
      }
      if (std::ranges::any_of(sum->equation.arrivals, &Sketch::has_values)) cohorts[key].push_back(sum);
    }
    return cohorts;
  }

  // Gives those that are no sum of these ranks' arrivals.
  std::vector<Sum*> settle(const std::vector<Sum*>& sums, bool of_all_ranks) {
    std::vector<Sum*> rest;
    for (auto& [key, cohort] : cohorts_of(sums, of_all_ranks)) {
      if (try_account(cohort, key.second)) continue;
      // A mask or a decay may concern only some of them.
      const auto others = std::stable_partition(cohort.begin(), cohort.end(),
                                                [](const Sum* each) { return is_plain_sum(each->equation); });
      for (const std::vector<Sum*>& part : {std::vector(cohort.begin(), others), std::vector(others, cohort.end())}) {
        if (part.empty() || part.size() == cohort.size() || !try_account(part, key.second))
          rest.insert(rest.end(), part.begin(), part.end());
      }
    }
    return rest;
  }

  bool try_account(const std::vector<Sum*>& cohort, const std::vector<ColumnKey>& keys) {
    std::vector<Column> columns;
    for (size_t index = 0; index < keys.size(); ++index) {
      const AuditedStep* rank = keys[index].first;
      const bool goes_on = index > 0 && keys[index - 1].first == rank;
      columns.push_back({static_cast<uint32_t>(rank->process->rank), goes_on ? columns.back().turn + 1 : 0,
                         std::ranges::count(cohort[0]->appliers, rank, &Replica::rank) > 0});
    }
    std::vector<const Equation*> equations;
    equations.reserve(cohort.size());
    for (const Sum* each : cohort) equations.push_back(&each->equation);
    const std::optional<Fit> fit = fit_step(equations, columns);
    if (fit) open_account(cohort, keys, fit);
    return fit.has_value();
  }

  void open_account(const std::vector<Sum*>& cohort, const std::vector<ColumnKey>& keys,
                    const std::optional<Fit>& fit) {
    Account& account = step_.accounts.emplace_back(Account{.ranks = {}, .is_linear = fit.has_value()});
    for (const Replica& each : cohort[0]->appliers) account.ranks.push_back(each.rank);
    for (size_t index = 0; index < keys.size(); ++index)
      account.shares.push_back({keys[index].first->process, keys[index].second, fit ? fit->coefficients[index] : 0});
    for (const Share& each : account.shares) account.largest = std::max(account.largest, std::abs(each.coefficient));
    if (fit)
      std::tie(account.carry, account.has_one_scale, account.residual) =
          std::tuple(fit->carry, fit->has_one_scale, fit->residual);
    for (const Sum* sum : cohort) {
      account.parameters.push_back(sum->appliers[0].gradient->id);
      for (const Replica& each : sum->appliers) each.gradient->account = &account;
    }
    std::ranges::sort(account.parameters);
  }

  JointStep& step_;
  std::deque<Sum> sums_;
};

}  // namespace

bool Account::is_absent(const Share& share) const { return std::abs(share.coefficient) < kLeastShare * largest; }

const Share* Account::share_of(const Process& process, uint32_t backward) const {
  const auto place = [](const Share& each) { return std::pair(each.process->rank, each.backward); };
  const auto found = std::ranges::lower_bound(shares, std::pair(process.rank, backward), {}, place);
  return found != shares.end() && found->process == &process && found->backward == backward ? &*found : nullptr;
}

bool Account::mixes_ranks() const {
  return std::ranges::any_of(
      shares, [&](const Share& each) { return each.process != &process() && is_linear && !is_absent(each); });
}

std::vector<int> JointStep::rank_numbers() const {
  std::vector<int> numbers;
  numbers.reserve(ranks.size());
  for (const AuditedStep* rank : ranks) numbers.push_back(rank->process->rank);
  return numbers;
}

const Account* JointStep::main_account() const {
  const auto size = [](const Account& each) {
    return std::tuple(each.is_linear, each.shares.size(), each.parameters.size());
  };
  const auto found = std::ranges::max_element(accounts, {}, size);
  return found != accounts.end() && found->is_linear ? &*found : nullptr;
}

const SteppedGradient& Account::example() const {
  const auto sketch_size = [&](ParameterId id) {
    const Sketch& applied = ranks[0]->gradient_of(id)->applied;
    return applied.has_values() ? applied.size : 0;
  };
  return *ranks[0]->gradient_of(*std::ranges::max_element(parameters, {}, sketch_size));
}

JobLedger::JobLedger(const Job& job) {
  std::map<std::tuple<uint64_t, size_t, size_t, std::string_view>, std::vector<AuditedStep*>> joint;
  std::set<std::string_view> keys;
  for (const auto& process : job.processes) audits_[process.get()];
  for_each_in_parallel(job.processes.size(), [&](size_t index) {
    const Process& process = *job.processes[index];
    audits_.at(&process) = ProcessAudits(process, kMostBytesRead / job.processes.size());
  });
  for (const auto& process : job.processes) {
    const std::string_view key = process->trace.property(trace::kKeyFingerprint);
    if (!key.empty()) keys.insert(key);
    std::map<std::pair<uint64_t, size_t>, size_t> repeats;
    for (AuditedStep& each : audits_.at(process.get()).steps) {
      const size_t optimizer = process->optimizers.at(each.step->optimizer).order;
      joint[{each.step->step, optimizer, repeats[{each.step->step, optimizer}]++, key}].push_back(&each);
    }
  }
  has_several_keys_ = keys.size() > 1;
  for (const auto& [place, ranks] : joint) {
    JointStep& step = steps_.emplace_back(JointStep{{ranks.begin(), ranks.end()}});
    step.has_all_ranks = std::ssize(ranks) >= job.world_size();
    const Accountant accountant(step, ranks);
  }
}

const JobLedger& ledger_of(const Job& job) {
  if (!job.ledger) job.ledger = std::make_shared<JobLedger>(job);
  return *job.ledger;
}

bool has_entered(const Process& process, const SteppedGradient& gradient, uint32_t backward) {
  if (gradient.account == nullptr || !gradient.account->is_linear) return has_backward(gradient.contents, backward);
  const Share* share = gradient.account->share_of(process, backward);
  return share != nullptr && !gradient.account->is_absent(*share);
}

}  // namespace gradblame::ledger
