// Finds the condition that made one execution leave out a call that another made.
#pragma once

#include <map>
#include <set>
#include <string>

#include "analyzer/control/control_flow.h"
#include "analyzer/model/process.h"

namespace gradblame {

// The lines that ran in a stretch of a process, by function and module. Its keys compare across processes.
class Coverage {
 public:
  Coverage(const Process& process, Ordinal first, Ordinal last);

  static std::string key_of(const Process& process, const Call& call);
  const std::set<uint32_t>* lines(const std::string& key) const;
  bool entered(ModuleId module) const { return modules_.contains(module); }

 private:
  std::map<std::string, std::set<uint32_t>> lines_;
  std::set<ModuleId> modules_;
};

struct Branch {
  Site site{};  // The guard, or the guarded call if none is found.
  std::optional<Guard> guard{};
  std::vector<Site> other_guards{};       // Conditions that the trace cannot rule out.
  bool is_observed = false;               // Else the guard is inferred from the lines that ran.
  std::optional<bool> held_for_runner{};  // Of an observed condition with only two outcomes.
};

Branch branch_from(const Process& runner, const Call& call, const std::vector<Guard>& guards);

// A guard that is only inferred is worded as likely.
Cause blame_branch(const Branch& branch, CauseKind kind, std::string label);

// The handler in the user's code that would swallow an exception raised at `stack`.
std::optional<Branch> find_handler(const Process& process, StackId stack);

// `taken` is a stack of `runner` that the execution covered by `skipper` did not reach.
Branch find_branch(const Process& runner, StackId taken, const Coverage& skipper);

}  // namespace gradblame
