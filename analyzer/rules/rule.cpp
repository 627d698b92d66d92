#include "analyzer/rules/rule.h"

#include <fmt/core.h>

#include <algorithm>

namespace gradblame {
namespace {

void add_once(std::vector<std::string>& list, std::string item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(std::move(item));
}

std::vector<std::vector<const Process*>> alike_ranks(const Job& job) {
  std::map<std::string, size_t> places;
  std::vector<std::vector<const Process*>> groups;
  for (const auto& process : job.processes) {
    const auto continued = std::ranges::count_if(process->backwards, &Backward::continued);
    const std::string likeness =
        fmt::format("{} {} {} {} {} {}", process->work, process->trace.stack_count(), digest_of_lines(*process),
                    process->backward_count, process->steps.size(), continued);
    const auto [place, is_new] = places.try_emplace(likeness, groups.size());
    (is_new ? groups.emplace_back() : groups[place->second]).push_back(process.get());
  }
  return groups;
}

}  // namespace

void RuleResult::add(const Process& process, Finding finding, MayFollow may_follow) {
  faults.push_back({&process, std::move(finding), std::move(may_follow), false});
}

void RuleResult::add_about_parameters(const Process& process, Finding finding, MayFollow may_follow) {
  faults.push_back({&process, std::move(finding), std::move(may_follow), true});
}

void RuleResult::add_all(RuleResult other) {
  std::ranges::move(other.faults, std::back_inserter(faults));
  std::ranges::move(other.undecided, std::back_inserter(undecided));
  if (good_end.empty()) good_end = std::move(other.good_end);
  for (std::string& what : other.covered) cover(std::move(what));
  for (std::string& what : other.skipped) skip(std::move(what));
}

void RuleResult::cover(std::string what) { add_once(covered, std::move(what)); }
void RuleResult::skip(std::string what) { add_once(skipped, std::move(what)); }

bool RuleResult::is_within(size_t count, size_t limit, std::string_view what_is_left) {
  if (count > limit) skip(fmt::format("{} beyond the first {}", what_is_left, limit));
  return count <= limit;
}

uint64_t digest_of_lines(const Process& process) {
  // A sum, since threads may come to their lines in any order. Of squares, so that 1 and 4 are not 2 and 3.
  uint64_t lines = 0;
  for (trace::FrameId id = 0; id < process.trace.frame_count(); ++id) {
    const uint64_t place = process.trace.frame(id).line + process.trace.frame(id).address;
    lines += place * place;
  }
  return lines;
}

std::string likeness_of(const Process& process, const Backward& backward, const ParameterList& parameters) {
  return fmt::format("{} {} {} {}", backward.step, backward.end - backward.begin, process.code.line_key(backward.stack),
                     join(process.names(parameters), " "));
}

RuleResult on_each_kind_of_rank(const Job& job, std::string_view what,
                                RuleResult (*search)(const Job&, const Process&)) {
  constexpr size_t kMostKindsOfRank = 8;
  RuleResult all;
  for (size_t kinds = 0; const std::vector<const Process*>& ranks : alike_ranks(job)) {
    if (!all.is_within(++kinds, kMostKindsOfRank, fmt::format("{}, on ranks that differ from each other,", what)))
      break;
    RuleResult own = search(job, *ranks[0]);
    for (Fault& fault : own.faults) {
      for (const Process* rank : ranks) fault.finding.ranks.push_back(rank->rank);
      fault.finding.cause.ranks = fault.finding.ranks;
    }
    all.add_all(std::move(own));
  }
  return all;
}

}  // namespace gradblame
