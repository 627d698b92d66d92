#include "analyzer/rules/root_causes.h"

#include <algorithm>
#include <set>

#include "analyzer/advice/findings.h"

namespace gradblame {
namespace {

void add_missing(std::vector<int>& to, const std::vector<int>& from) {
  for (const int rank : from) {
    if (const auto place = std::ranges::lower_bound(to, rank); place == to.end() || *place != rank)
      to.insert(place, rank);
  }
}

// These are known from events that are always recorded.
bool needs_no_ops(const Process& process, const Finding& finding) {
  using enum CauseKind;
  if (finding.kind == FindingKind::MustStayFrozen || finding.kind == FindingKind::GradientSpike) return true;
  if (finding.kind == FindingKind::RankDivergence && process.trace.observed(trace::Observation::Branches)) return true;
  return std::ranges::count(std::array{Exception, Killed, OutOfMemory, SizeMismatch, RootMismatch, ModelMismatch,
                                       Setting, RequiresGradOff, UnfrozenAfterWrap, ZeroLearningRate, RoundedAway,
                                       StepSkipped, GradientCleared, NeverCleared},
                            finding.cause.kind) > 0;
}

// Where --light left the ops out, a rule would take their absence for evidence. One guard serves all, so that no rule
// can forget it.
bool lacks_ops(const Process& process, const Finding& finding) {
  const bool has_ops = finding.focus.backward && *finding.focus.backward < process.backwards.size()
                           ? process.backwards[*finding.focus.backward].has_ops()
                           : finding.step == 0 || process.has_ops_in(finding.step);
  return !has_ops && !needs_no_ops(process, finding);
}

// The program caught the error, and a later backward gave gradients again.
bool was_survived(const Job& job, const Finding& finding) {
  const Folded<Backward>& backwards = job.processes.at(finding.focus.process)->backwards;
  const size_t index = finding.focus.backward.value_or(backwards.size());
  const auto trains = [](const Backward& each) { return each.completed() && each.reached != 0; };
  return index < backwards.size() && backwards[index].failed() &&
         std::any_of(backwards.from(index + 1), backwards.end(), trains);
}

class RootCauses {
 public:
  explicit RootCauses(const Job& job) : job_(job) {}

  void add(Fault fault) {
    Finding& finding = fault.finding;
    finding.focus.process = job_.index_of(*fault.process);
    if (lacks_ops(*fault.process, finding)) ask_for_ops(*fault.process, finding);
    if (follows_from_another(fault)) return;
    if (fault.may_follow.same_parameters && !finding.parameters.empty()) {
      std::erase_if(finding.parameters, [&](const std::string& name) { return is_blamed(name, finding); });
      if (finding.parameters.empty()) return;
    }
    if (finding.ranks.empty()) finding.ranks = {fault.process->rank};
    if (finding.cause.ranks.empty()) finding.cause.ranks = {fault.process->rank};
    merge(std::move(fault));
  }

  std::vector<Finding> finish() && {
    std::vector<Finding> findings;
    for (Root& root : roots_) {
      complete(job_, root.finding, root.is_about_parameters);
      findings.push_back(std::move(root.finding));
    }
    std::ranges::stable_sort(findings, {}, [](const Finding& each) { return std::pair(each.severity, each.step); });
    for (size_t index = 1; index < findings.size(); ++index) {
      if (std::optional<Edit>& edit = findings[index].edit; edit && edit->obstacle.empty())
        edit->obstacle = "`gradblame fix` mends only the first finding";
    }
    return findings;
  }

 private:
  struct Root {
    Finding finding;
    bool is_about_parameters, is_stop;
    bool explains;  // A note and an error that the program survived explain nothing.
    std::set<std::string> parameters{}, accounts_for{};
  };

  template <class Test>
  bool is_explained(const Finding& finding, Test test) const {
    return std::ranges::any_of(roots_, [&](const Root& root) {
      const bool is_its_like = root.finding.kind == finding.kind && root.finding.severity == finding.severity;
      return !is_its_like && test(root);
    });
  }

  bool is_blamed(const std::string& name, const Finding& finding) const {
    return is_explained(finding, [&](const Root& root) {
      return root.accounts_for.contains(name) || (root.explains && root.parameters.contains(name));
    });
  }

  bool follows_from_another(const Fault& fault) const {
    const MayFollow& may = fault.may_follow;
    const Site& site = fault.finding.cause.site;
    const auto stopped_before = [&](const Root& root) { return root.is_stop && root.finding.step <= may.stop_by_step; };
    const auto is_on_same_line = [&](const Root& root) {
      return root.explains && site.location() != nullptr && site.is_on_line_of(root.finding.cause.site);
    };
    const Finding& finding = fault.finding;
    return is_explained(finding, stopped_before) || (may.same_line && is_explained(finding, is_on_same_line)) ||
           (!may.parameter.empty() && is_blamed(may.parameter, finding));
  }

  void merge(Fault fault) {
    Finding& finding = fault.finding;
    auto root = std::ranges::find_if(roots_, [&](const Root& each) {
      const Finding& known = each.finding;
      return known.kind == finding.kind && known.severity == finding.severity &&
             known.cause.kind == finding.cause.kind && known.cause.site.is_on_line_of(finding.cause.site);
    });
    std::vector<std::string> parameters = std::exchange(finding.parameters, {});
    const std::vector<std::string> accounts_for = std::exchange(finding.accounts_for, {});
    const std::vector<int> ranks = std::exchange(finding.ranks, {}), culprits = std::exchange(finding.cause.ranks, {});
    if (root == roots_.end()) {
      const bool explains = finding.severity != Severity::Note && !was_survived(job_, finding);
      const bool is_stop = explains && finding.is_failure();
      root = roots_.insert(root, {std::move(finding), fault.is_about_parameters, is_stop, explains});
    }
    add_missing(root->finding.ranks, ranks);
    add_missing(root->finding.cause.ranks, culprits);
    root->accounts_for.insert(accounts_for.begin(), accounts_for.end());
    if (root->finding.parameters == parameters) return;
    for (std::string& name : parameters) {
      if (root->parameters.insert(name).second) root->finding.parameters.push_back(std::move(name));
    }
  }

  const Job& job_;
  std::vector<Root> roots_;
};

}  // namespace

std::vector<Finding> root_causes(const Job& job, std::vector<Fault> faults) {
  std::ranges::stable_sort(faults, {}, [](const Fault& each) {
    return std::pair(each.finding.severity != Severity::Error, each.finding.kind);
  });
  RootCauses roots(job);
  for (Fault& fault : faults) roots.add(std::move(fault));
  return std::move(roots).finish();
}

}  // namespace gradblame
