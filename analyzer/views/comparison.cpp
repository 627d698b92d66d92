#include "analyzer/views/comparison.h"

#include <fmt/core.h>

#include "analyzer/lore/ops.h"
#include "analyzer/model/names.h"
#include "analyzer/views/missed_steps.h"

namespace gradblame {
namespace {

using About = Difference::About;

constexpr const char *kTrains = "trains", *kDoesNotExist = "does not exist";

struct Fact {
  std::string value{};
  Site site{};
  bool is_usual = false;  // The line behind a difference is then the other run's.
};

struct Treatment {
  std::string name{};
  std::map<About, Fact> facts{};
  std::vector<bool> reached{};  // In each of the whole steps that both runs have.
  Site pause{};                 // The line that is behind a pause, if it has one.
};

std::vector<bool> reached_by(const Job& job, const ParameterTable& table, uint64_t steps) {
  std::vector<bool> reached(table.entries.size());
  for (size_t number = 0; number < job.processes.size(); ++number) {
    const Process& process = *job.processes[number];
    std::set<ListId> lists;
    for (const Backward& backward : process.backwards) {
      if (backward.step > steps || !lists.insert(backward.reached).second) continue;
      for (const ParameterId id : process.list(backward.reached)) {
        if (table.entry_of[number][id] != kNone) reached[table.entry_of[number][id]] = true;
      }
    }
  }
  return reached;
}

std::map<std::string_view, const Finding*> hindrances_in(const Report& report) {
  using enum FindingKind;
  std::map<std::string_view, const Finding*> hindrances;
  for (const Finding& finding : report.findings) {
    if (std::ranges::count(std::array{UnusedParameter, LossWithoutGrad, OptimizerMismatch, ZeroGradient, NoUpdate,
                                      UnsyncedGradients, IdleParameter},
                           finding.kind) == 0)
      continue;
    for (const std::string& name : finding.parameters) hindrances.try_emplace(name, &finding);
  }
  return hindrances;
}

Fact training_of(const ParameterTable& table, const ParameterTable::Entry& entry, bool is_reached,
                 const Finding* hindrance) {
  const Site made = entry.process->site(entry.parameter().declared_at);
  const FindingKind kind = hindrance != nullptr ? hindrance->kind : FindingKind::IdleParameter;
  if (is_reached && kind == FindingKind::ZeroGradient) return {"gets only zero gradients", hindrance->cause.site};
  if (is_reached && (kind == FindingKind::NoUpdate || kind == FindingKind::OptimizerMismatch))
    return {"gets gradients and does not move", hindrance->cause.site};
  if (is_reached) return {kTrains, made, true};
  for (const size_t fact : entry.facts) {
    if (table.facts[fact].role == Role::Frozen) return {"is frozen", table.facts[fact].site};
  }
  return {"gets no gradient", hindrance != nullptr ? hindrance->cause.site : made};
}

std::map<std::string, Treatment> treatments_in(const Job& job, const Report& report, uint64_t steps,
                                               const std::vector<uint64_t>& whole_steps) {
  const ParameterTable table(job);
  std::vector<std::vector<bool>> by_step = reached_in(job, table, whole_steps);
  const std::vector<bool> reached = reached_by(job, table, steps);
  const std::map<std::string_view, const Finding*> hindrances = hindrances_in(report);
  std::map<std::string, Treatment> all;
  std::map<const Process*, std::map<ParameterId, Switch>> switches;
  for (size_t index = 0; index < table.entries.size(); ++index) {
    const ParameterTable::Entry& entry = table.entries[index];
    const Process& process = *entry.process;
    if (entry.parameter().replaced && entry.parameter().gradients == 0) continue;
    const auto found = hindrances.find(entry.parameter().name);
    const Finding* hindrance = found != hindrances.end() ? found->second : nullptr;
    std::string key = lasting_name(process, entry.parameter().name);
    while (all.contains(key)) key += "'";
    Treatment& treatment = all[key] = {entry.parameter().name};
    treatment.facts[About::Training] = training_of(table, entry, reached[index], hindrance);
    treatment.reached = std::move(by_step[index]);
    const auto [known, is_new] = switches.try_emplace(&process);
    if (is_new) known->second = process.switches_before(process.trace.end());
    const auto change = known->second.find(entry.id);
    if (hindrance != nullptr) treatment.pause = hindrance->cause.site;
    if (change != known->second.end() && !change->second.trainable)
      treatment.pause = process.site(change->second.stack);
    Fact &optimizer = treatment.facts[About::Optimizer] = {"is in no optimizer", {}, true},
         &reduction = treatment.facts[About::Reduction] = {"is not averaged", {}, true};
    for (const size_t number : entry.facts) {
      const ParameterTable::Fact& fact = table.facts[number];
      if (fact.role == Role::Reduced && reduction.is_usual) reduction = {"is averaged by " + fact.agent, fact.site};
      if (fact.role == Role::Optimizer && optimizer.is_usual) optimizer = {"is stepped by " + fact.agent, fact.site};
    }
    if (hindrance != nullptr && hindrance->kind == FindingKind::UnsyncedGradients && hindrance->step <= steps)
      reduction = {"is not averaged", hindrance->cause.site};
  }
  return all;
}

bool is_programs_own(const Process& process, const Collective& call) {
  const auto is_inside = [&](FrameRole role) { return process.code.is_inside(call.stack, role); };
  return is_inside(FrameRole::Collective) && !is_inside(FrameRole::Parallel) && !is_inside(FrameRole::Fsdp);
}

// The program's own, by what they are and the function that calls them. Their sizes follow the data.
std::map<std::string, Site> collectives_in(const Job& job, uint64_t steps) {
  std::map<std::string, Site> found;
  for (const auto& process : job.processes) {
    std::set<std::pair<StackId, trace::StringId>> seen;
    for (const Collective& call : process->collectives.representatives()) {
      if (call.step > steps || call.purpose != 0 || !seen.emplace(call.stack, call.op).second ||
          !is_programs_own(*process, call))
        continue;
      const Site site = process->site(call.stack);
      const std::string_view function = site.location() != nullptr ? std::string_view(site.location()->function) : "";
      const std::string_view op = ops::collective_name(process->trace.text(call.op));
      const bool is_top_level = site.location() != nullptr && has_role(*site.location(), FrameRole::TopLevel);
      found.try_emplace(is_top_level ? fmt::format("{} at top level", op) : fmt::format("{} in {}", op, function),
                        site);
    }
  }
  return found;
}

void add(Comparison& comparison, About about, const std::string& name, const Fact& before, const Fact& after) {
  const bool is_in_first = after.site.location() == nullptr || (after.is_usual && before.site.location() != nullptr);
  const Site& site = is_in_first ? before.site : after.site;
  const auto same = std::ranges::find_if(comparison.differences, [&](const Difference& each) {
    return each.about == about && each.before == before.value && each.after == after.value &&
           each.site.brief() == site.brief();
  });
  (same != comparison.differences.end()
       ? *same
       : comparison.differences.emplace_back(Difference{about, {}, {}, before.value, after.value, site, is_in_first}))
      .parameters.push_back(name);
}

void compare_pauses(Comparison& comparison, const Treatment& before, const Treatment& after,
                    const std::vector<uint64_t>& steps) {
  if (before.facts.at(About::Training).value != kTrains || after.facts.at(About::Training).value != kTrains) return;
  const auto fact_of = [&](const Treatment& own, const Treatment& other) {
    const std::string pause = pause_unlike(own.reached, other.reached, steps);
    return pause.empty() ? Fact{kTrains, {}, true} : Fact{pause, own.pause};
  };
  const Fact first = fact_of(before, after), second = fact_of(after, before);
  if (first.value != second.value) add(comparison, About::Training, after.name, first, second);
}

void compare_parameters(Comparison& comparison, const std::map<std::string, Treatment>& first,
                        const std::map<std::string, Treatment>& second, const std::vector<uint64_t>& steps) {
  const Fact absent{kDoesNotExist};
  for (const auto& [key, before] : first) {
    const Fact& trained = before.facts.at(About::Training);
    const auto after = second.find(key);
    if (after == second.end()) {
      if (trained.value == kTrains) add(comparison, About::Training, before.name, trained, absent);
      continue;
    }
    compare_pauses(comparison, before, after->second, steps);
    for (const auto& [about, fact] : before.facts) {
      const Fact& other = after->second.facts.at(about);
      const bool neither_trains = about == About::Training && fact.value != kTrains && other.value != kTrains;
      if (fact.value != other.value && !neither_trains) add(comparison, about, after->second.name, fact, other);
      if (about == About::Training && (fact.value != kTrains || other.value != kTrains)) break;
    }
  }
  for (const auto& [key, after] : second) {
    if (const Fact& trained = after.facts.at(About::Training); !first.contains(key) && trained.value == kTrains)
      add(comparison, About::Training, after.name, absent, trained);
  }
}

struct JudgedJob {
  const Job& job;
  const Report& report;

  std::set<std::string> lasting_names(const std::vector<std::string>& names) const {
    std::set<std::string> lasting;
    for (const std::string& name : names) lasting.insert(lasting_name(*job.processes[0], name));
    return lasting;
  }
};

// Lines move, so a finding is known by its parameters, or else by the function that it blames.
bool is_same_finding(const JudgedJob& run, const Finding& finding, const JudgedJob& other_run, const Finding& other) {
  if (finding.kind != other.kind || finding.cause.kind != other.cause.kind || finding.severity != other.severity)
    return false;
  const auto function_of = [](const Finding& each) {
    return each.cause.site.location() != nullptr ? each.cause.site.location()->function : "";
  };
  if (finding.parameters.empty() || other.parameters.empty()) return function_of(finding) == function_of(other);
  const std::set<std::string> theirs = other_run.lasting_names(other.parameters);
  return std::ranges::any_of(run.lasting_names(finding.parameters),
                             [&](const std::string& name) { return theirs.contains(name); });
}

void add_own_findings(Comparison& comparison, const JudgedJob& run, const JudgedJob& other, bool is_first) {
  std::set<std::string> told;
  for (const Difference& each : comparison.differences) {
    if (each.about == About::Finding) continue;
    for (const JudgedJob* side : {&run, &other}) told.merge(side->lasting_names(each.parameters));
  }
  const std::map<std::string_view, const Finding*> hindrances = hindrances_in(run.report);
  std::set<const Finding*> paired;
  for (const Finding& finding : run.report.findings) {
    const auto pairs_with = [&](const Finding& each) {
      return is_same_finding(run, finding, other, each) && paired.insert(&each).second;
    };
    const bool is_told = !finding.parameters.empty() && hindrances.contains(finding.parameters[0]) &&
                         hindrances.at(finding.parameters[0]) == &finding &&
                         std::ranges::includes(told, run.lasting_names(finding.parameters));
    if (finding.kind == FindingKind::GradientSpike) continue;  // That is a matter of values.
    if (std::ranges::any_of(other.report.findings, pairs_with) || is_told ||
        (finding.severity == Severity::Note && finding.step > comparison.steps))
      continue;
    const std::string has = finding.message + (finding.step > 0 ? fmt::format(" (step {})", finding.step) : "");
    const std::string has_not = finding.step > comparison.steps ? "ended before that step" : "has no such finding";
    comparison.differences.push_back({About::Finding, finding.title(), finding.parameters, is_first ? has : has_not,
                                      is_first ? has_not : has, finding.cause.site, is_first});
  }
}

Comparison compare_jobs(const Job& first, const Report& first_report, const Job& second, const Report& second_report) {
  const auto [fewer, more] = std::minmax({first.last_backward_step(), second.last_backward_step()});
  Comparison comparison{.steps = fewer, .steps_left_out = more - fewer};
  for (const auto& [which, report] : {std::pair{"first", &first_report}, std::pair{"second", &second_report}}) {
    for (const NotJudged& gap : report->not_judged)
      comparison.not_judged.push_back(fmt::format("in the {} run, {}", which, gap.message));
  }
  std::vector<uint64_t> whole_steps;
  std::ranges::set_intersection(whole_steps_of(first), whole_steps_of(second), std::back_inserter(whole_steps));
  if (comparison.steps == 0) {
    comparison.not_judged.emplace_back("one of the runs has no backward");
  } else {
    compare_parameters(comparison, treatments_in(first, first_report, comparison.steps, whole_steps),
                       treatments_in(second, second_report, comparison.steps, whole_steps), whole_steps);
  }
  // Programs and libraries leave their collectives out on one rank. Where more ranks lack them, a finding says so.
  const bool only_one_has_ranks = (first.world_size() == 1) != (second.world_size() == 1);
  if (only_one_has_ranks)
    std::erase_if(comparison.differences, [](const Difference& each) { return each.about == About::Reduction; });
  for (Difference& each : comparison.differences)
    each.subject = listed((each.after == kDoesNotExist ? first : second).spoken(each.parameters));
  const std::array calls = {collectives_in(first, comparison.steps), collectives_in(second, comparison.steps)};
  for (const bool is_first : {true, false}) {
    if (only_one_has_ranks && (is_first ? second : first).world_size() == 1) continue;
    for (const auto& [call, site] : calls.at(is_first ? 0 : 1)) {
      if (comparison.steps == 0 || calls.at(is_first ? 1 : 0).contains(call)) continue;
      comparison.differences.push_back({About::Collective,
                                        call,
                                        {},
                                        is_first ? "is called" : "is not called",
                                        is_first ? "is not called" : "is called",
                                        site,
                                        is_first});
    }
  }
  add_own_findings(comparison, {first, first_report}, {second, second_report}, true);
  add_own_findings(comparison, {second, second_report}, {first, first_report}, false);
  return comparison;
}

// Beside a job that trained, one that only joined a group is no job to compare.
std::vector<size_t> comparable_jobs(const JudgedRun& run) {
  std::vector<size_t> found;
  for (size_t index = 0; index < run.jobs.size(); ++index) {
    if (run.jobs[index].last_backward_step() > 0 || !run.reports[index].findings.empty()) found.push_back(index);
  }
  return found.empty() ? std::vector{run.jobs.size() - 1} : found;
}

}  // namespace

Comparison compare_runs(const JudgedRun& first, const JudgedRun& second) {
  const std::vector<size_t> before = comparable_jobs(first), after = comparable_jobs(second);
  const bool are_several = before.size() > 1 || after.size() > 1;
  Comparison all{.jobs = std::min(before.size(), after.size())};
  for (size_t pair = 0; pair < all.jobs; ++pair) {
    const Job& job = second.jobs[after[pair]];
    Comparison one =
        compare_jobs(first.jobs[before[pair]], first.reports[before[pair]], job, second.reports[after[pair]]);
    all.steps += one.steps;
    all.steps_left_out += one.steps_left_out;
    for (Difference& each : one.differences)
      all.differences.emplace_back(std::move(each)).job = are_several ? job.name : "";
    for (const std::string& gap : one.not_judged)
      all.not_judged.push_back(are_several ? fmt::format("{} (job {})", gap, job.name) : gap);
  }
  const bool first_has_more = before.size() > after.size();
  for (const size_t index : std::span(first_has_more ? before : after).subspan(all.jobs)) {
    all.differences.push_back({About::Job,
                               (first_has_more ? first : second).jobs[index].name,
                               {},
                               first_has_more ? "ran" : "did not run",
                               first_has_more ? "did not run" : "ran",
                               {},
                               first_has_more});
  }
  return all;
}

}  // namespace gradblame
