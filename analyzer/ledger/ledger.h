// The gradient ledger: with what coefficient each backward of each rank entered each audited step.
#pragma once

#include <deque>

#include "analyzer/ledger/audited_steps.h"
#include "analyzer/model/job.h"

namespace gradblame::ledger {

// Replicas' gradients that are further apart than this are not the same but for rounding.
inline constexpr double kReplicaTolerance = 2e-2;

struct Share {
  const Process* process;
  uint32_t backward;
  double coefficient = 0;
};

// Parameters that the same backwards reached, and on which the same ranks took the same step.
struct Account {
  std::vector<const AuditedStep*> ranks;  // Those that applied it, whole or in shards.
  ParameterList parameters{};             // As the first of them numbers them.
  std::vector<Share> shares{};            // By rank, then by backward.
  bool is_linear = false;                 // Else the coefficients are not known.
  bool has_one_scale = true;              // Else they are those of the median parameter.
  double residual = 0;                    // What they leave unexplained, relative to the gradients' length.
  double largest = 0;                     // Of the coefficients.
  double carry = 0;                       // The coefficient of SteppedGradient::carried.

  const Process& process() const { return *ranks[0]->process; }
  bool is_absent(const Share& share) const;  // Next to the largest.
  const Share* share_of(const Process& process, uint32_t backward) const;
  bool mixes_ranks() const;
  const SteppedGradient& example() const;  // On its first rank, that of a parameter whose sketches tell most.
};

// The same parameter, or the same shard of it, with other gradients on two ranks.
struct Disagreement {
  std::array<const AuditedStep*, 2> ranks;
  std::array<const SteppedGradient*, 2> gradients;
};

// One step of one optimizer, on the ranks that audited it with the same key.
struct JointStep {
  std::vector<const AuditedStep*> ranks{};
  std::deque<Account> accounts{};
  std::vector<Disagreement> disagreements{};
  bool has_all_ranks = false;

  std::vector<int> rank_numbers() const;
  const Account* main_account() const;  // The linear one with the most backwards, then parameters. Null if none is.
};

class JobLedger {
 public:
  explicit JobLedger(const Job& job);
  JobLedger(const JobLedger&) = delete;
  JobLedger& operator=(const JobLedger&) = delete;

  const ProcessAudits& of(const Process& process) const { return audits_.at(&process); }
  const std::deque<JointStep>& steps() const { return steps_; }  // In the order of their numbers.
  bool has_several_keys() const { return has_several_keys_; }

 private:
  std::map<const Process*, ProcessAudits> audits_;
  std::deque<JointStep> steps_;
  bool has_several_keys_ = false;
};

const JobLedger& ledger_of(const Job& job);  // It is built on first use.

// Whether the backward's gradient went into the step. Where that is no sum, the writes on the way tell.
bool has_entered(const Process& process, const SteppedGradient& gradient, uint32_t backward);

}  // namespace gradblame::ledger
