#include "analyzer/rules/loop/coverage.h"

#include <fmt/core.h>

#include "analyzer/advice/findings.h"
#include "analyzer/ledger/ledger.h"

namespace gradblame {
namespace {

using ledger::Change;

struct Audited {
  using NamesByStep = std::set<std::pair<uint64_t, std::string>>;

  std::set<std::string> stepped, summed;
  std::set<uint64_t> steps;
  NamesByStep linear;                             // One optimizer may hand its work on to another.
  std::map<std::string, NamesByStep> not_linear;  // By the line that made it so, if one was seen.

  void add(const ledger::JointStep& step) {
    for (const ledger::AuditedStep* rank : step.ranks) {
      for (const ParameterId id : rank->process->list(rank->step->with_gradient))
        stepped.insert(rank->process->parameters[id].name);
    }
    const uint64_t number = step.ranks[0]->step->step;
    for (const ledger::Account& account : step.accounts) {
      steps.insert(number);
      const std::vector<std::string> names = account.process().names(account.parameters);
      summed.insert(names.begin(), names.end());
      for (const std::string& name : names) {
        if (account.is_linear) linear.emplace(number, name);
        // Another rank's backwards may be all that is missing.
        if (!account.is_linear && step.has_all_ranks && account.example().applied.is_telling())
          not_linear[non_linear_line(account)].emplace(number, name);
      }
    }
  }

  static std::string non_linear_line(const ledger::Account& account) {
    const std::vector<Change>& changes = account.example().changes;
    for (const Change::Kind kind : {Change::Kind::NotLinear, Change::Kind::Assigned, Change::Kind::InBackward}) {
      const auto found = std::ranges::find_if(
          changes, [&](const Change& each) { return each.is_on_path && each.kind == kind && each.stack != 0; });
      if (found != changes.end()) return account.process().site(found->stack).brief();
    }
    return {};
  }
};

// One whose gradient was zero where it was sampled, or is sparse, or came past autograd.
std::vector<std::string> never_sketched(const Job& job, const Audited& audited) {
  std::vector<std::string> names;
  for (const std::string& name : audited.stepped) {
    const std::optional<ParameterId> id = job.processes[0]->parameter_named(name);
    if (!audited.summed.contains(name) && id && job.processes[0]->parameters[*id].gradients > 0) names.push_back(name);
  }
  return names;
}

}  // namespace

void tell_coverage(const Job& job, RuleResult& result) {
  const ledger::JobLedger& ledger = ledger::ledger_of(job);
  Audited audited;
  for (const ledger::JointStep& step : ledger.steps()) audited.add(step);
  if (audited.steps.size() < 2) {
    result.skip(audited.steps.empty() && job.processes[0]->step_count > 1
                    ? "clearing, clipping and accumulation, as no step's gradients could be sketched"
                    : "clearing, clipping and accumulation, after so few steps");
    return;
  }
  result.cover(fmt::format("clearing, clipping and accumulation ({})", counted(audited.steps.size(), "audited step")));
  for (const auto& [line, steps] : audited.not_linear) {
    std::set<std::string> names;
    for (const auto& each : steps) {
      if (!audited.linear.contains(each)) names.insert(each.second);
    }
    if (!names.empty())
      result.skip(fmt::format("accumulation in {}, whose step is no plain sum of backward passes{}",
                              subject_of(job, {names.begin(), names.end()}), line.empty() ? "" : " after " + line));
  }
  if (const std::vector<std::string> names = never_sketched(job, audited); !names.empty())
    result.skip(
        fmt::format("accumulation in {}, whose sampled gradients were zero or unreadable", subject_of(job, names)));
  if (ledger.of(*job.processes[0]).is_abridged) result.skip("some audited steps, of a job this large");
  if (ledger.has_several_keys()) result.skip("gradients across ranks, which had different keys (set GRADBLAME_KEY)");
  if (std::ranges::any_of(job.processes, [&](const auto& each) { return ledger.of(*each).is_damaged; }))
    result.skip("the audited steps after a damaged one");
}

}  // namespace gradblame
