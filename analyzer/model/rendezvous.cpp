#include "analyzer/model/rendezvous.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <numeric>
#include <span>

namespace gradblame {
namespace {

using Milliseconds = int64_t;
using Ranks = std::set<int>;
using Joins = std::vector<bool>;  // For each part in order, whether it is joined to the one before it.

constexpr Milliseconds kLongestWait = 30 * 60'000;  // For the other ranks: torch's default time-out.
constexpr Milliseconds kAtOnce = 60'000;            // With room for clocks that differ.
constexpr Milliseconds kJitter = 100;

struct Meeting {
  std::string host, port;
  std::string machine;  // Where the process ran.
  std::string labels;   // What the launcher and the scheduler call the job.
  std::optional<Milliseconds> time;

  bool is_loopback() const { return host == "localhost" || host == "::1" || host.starts_with("127."); }
  std::string key() const { return host + "|" + port + "|" + (is_loopback() ? machine : "") + "|" + labels; }
};

Meeting meeting_of(const Job& job) {
  const trace::Trace& trace = job.processes[0]->trace;
  Meeting meeting{.host = {}, .port = {}, .machine = std::string(trace.property("host")), .labels = {}, .time = {}};
  if (const std::string_view store = trace.property("store"); !store.empty()) {
    meeting.host = store.substr(0, store.rfind(':'));
    meeting.port = store.substr(store.rfind(':') + 1);
  } else if (!trace.property("RANK").empty()) {
    meeting.host = trace.property("MASTER_ADDR");
    meeting.port = trace.property("MASTER_PORT");
  }
  const std::string_view joined = trace.property("joined_at");
  if (uint64_t time = 0; std::from_chars(joined.begin(), joined.end(), time).ec == std::errc())
    meeting.time = static_cast<Milliseconds>(std::min<uint64_t>(time, INT64_MAX / 4));
  const auto add_labels = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) meeting.labels.append(trace.property(name)).append("|");
  };
  add_labels({"TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"});
  // The nodes of one job can differ in these, but without a time nothing else tells its attempts apart.
  if (!meeting.time) add_labels({"TORCHELASTIC_RESTART_COUNT", "SLURM_STEP_ID"});
  return meeting;
}

Ranks ranks_of(std::span<const Job> parts) {
  Ranks ranks;
  for (const Job& part : parts) {
    for (const auto& process : part.processes) ranks.insert(process->rank);
  }
  return ranks;
}

bool are_disjoint(const Ranks& one, const Ranks& other) {
  return std::ranges::none_of(one.size() < other.size() ? one : other,
                              [&](int rank) { return (one.size() < other.size() ? other : one).contains(rank); });
}

bool are_disjoint(const Job& one, const Job& other) { return are_disjoint(ranks_of({&one, 1}), ranks_of({&other, 1})); }

bool are_within(const Meeting& one, const Meeting& other, Milliseconds span) {
  return one.time && other.time && std::abs(*one.time - *other.time) <= span;
}

void absorb(Job& job, Job& part) {
  job.runs.merge(part.runs);
  job.order = std::min(job.order, part.order);
  job.problems.insert(job.problems.end(), part.problems.begin(), part.problems.end());
  if (!job.command_end || (part.command_end && part.command_end->failed())) job.command_end = part.command_end;
  std::ranges::move(part.processes, std::back_inserter(job.processes));
  part.processes.clear();
}

// The parts that met at one place, in the order of their arrival. A place serves one job at a time.
class Arrivals {
 public:
  explicit Arrivals(std::vector<Job> parts) : parts_(std::move(parts)) {
    std::ranges::sort(parts_, {}, [](const Job& part) { return std::pair(meeting_of(part).time, part.order); });
    for (const Job& part : parts_) times_.push_back(meeting_of(part).time.value_or(0));
  }

  void move_jobs_to(std::vector<Job>& jobs) && {
    const Joins links = chosen_links();
    for (size_t index = 0; index < parts_.size(); ++index) {
      links[index] ? absorb(jobs.back(), parts_[index]) : jobs.push_back(std::move(parts_[index]));
    }
  }

 private:
  Milliseconds pause_before(size_t index) const { return times_[index] - times_[index - 1]; }

  // The first part of the job that `index` is in, and the one after its last.
  static std::pair<size_t, size_t> job_around(const Joins& links, size_t index) {
    size_t first = index, end = index + 1;
    while (links[first]) --first;
    while (end < links.size() && links[end]) ++end;
    return {first, end};
  }

  Ranks ranks_around(const Joins& links, size_t index) const {
    const auto [first, end] = job_around(links, index);
    return ranks_of(std::span(parts_).subspan(first, end - first));
  }

  Joins links_in_order() const {
    Joins links(parts_.size());
    Ranks present;
    for (size_t index = 0; index < parts_.size(); ++index) {
      Ranks arriving = ranks_of({&parts_[index], 1});
      links[index] = index > 0 && pause_before(index) <= kLongestWait && are_disjoint(present, arriving);
      if (!links[index]) present.clear();
      present.merge(arriving);
    }
    return links;
  }

  // Shortest pauses first. Parts stay apart where another pairing is nearly as good, and that is reported.
  std::pair<Joins, bool> links_by_nearness() const {
    Joins links(parts_.size());
    bool had_close_call = false;
    std::vector<size_t> seams(parts_.size() - 1);
    std::iota(seams.begin(), seams.end(), 1);
    std::ranges::stable_sort(seams, {}, [&](size_t seam) { return pause_before(seam); });
    for (const size_t seam : seams) {
      const Ranks before = ranks_around(links, seam - 1), after = ranks_around(links, seam);
      if (pause_before(seam) > kLongestWait || !are_disjoint(before, after)) continue;
      const auto is_rival = [&](size_t other_seam, size_t part, const Ranks& wanted, const Ranks& rival) {
        if (other_seam == 0 || other_seam == parts_.size()) return false;
        const Ranks ranks = ranks_around(links, part);
        return pause_before(other_seam) <= 2 * pause_before(seam) + kJitter && are_disjoint(ranks, wanted) &&
               !are_disjoint(ranks, rival);
      };
      const size_t first = job_around(links, seam - 1).first, end = job_around(links, seam).second;
      links[seam] = !is_rival(first, first - 1, before, after) && !is_rival(end, end, after, before);
      had_close_call = had_close_call || !links[seam];
    }
    return {links, had_close_call};
  }

  Joins chosen_links() const {
    Joins in_order = links_in_order();
    if (!knows_when_it_met(parts_[0]) || std::ranges::count(in_order, false) == 1) return in_order;
    const auto [by_nearness, had_close_call] = links_by_nearness();
    const auto jobs = static_cast<size_t>(std::ranges::count(in_order, false));
    size_t processes = 0;
    for (const Job& part : parts_) processes += part.processes.size();
    const bool are_all_whole = processes == jobs * static_cast<size_t>(parts_[0].world_size());
    return had_close_call && are_all_whole ? in_order : by_nearness;
  }

  std::vector<Job> parts_;
  std::vector<Milliseconds> times_;
};

// The machine that holds the store may call it localhost, and the others by a short name or a full one.
bool may_name_one_host(const Meeting& one, const Meeting& other) {
  if (one.is_loopback() || other.is_loopback()) return one.is_loopback() != other.is_loopback();
  return one.host == other.host || one.host.starts_with(other.host + ".") || other.host.starts_with(one.host + ".");
}

// For parts that do not describe their meeting alike.
bool are_one_job(const Job& one, const Job& other) {
  if (one.world_size() != other.world_size()) return false;
  const Meeting ours = meeting_of(one), theirs = meeting_of(other);
  const bool at_once = are_within(ours, theirs, kAtOnce), same_labels = ours.labels == theirs.labels;
  const bool coincide = at_once || (same_labels && !ours.time), same_port = ours.port == theirs.port;
  const bool were_named_together = one.order.folder != other.order.folder;
  if (were_named_together) return same_port && (at_once || same_labels) && are_disjoint(one, other);
  return coincide && ours.key() != theirs.key() && are_disjoint(one, other) &&
         (one.runs == other.runs || (same_port && may_name_one_host(ours, theirs)));
}

void join_sole_matches(std::vector<Job>& jobs) {
  std::vector<Job*> partial;
  for (Job& job : jobs) {
    if (!job.is_whole()) partial.push_back(&job);
  }
  // Empty if two of them have the same rank, since only one of those can be right.
  const auto sole_matches = [&](const Job& job) {
    std::vector<Job*> matches;
    Ranks offered;
    for (Job* other : partial) {
      if (other == &job || other->processes.empty() || !are_one_job(job, *other)) continue;
      Ranks ranks = ranks_of({other, 1});
      if (!are_disjoint(offered, ranks)) return std::vector<Job*>();
      offered.merge(ranks);
      matches.push_back(other);
    }
    return matches;
  };
  for (Job* job : partial) {
    std::vector<Job*> matches = job->processes.empty() ? std::vector<Job*>() : sole_matches(*job);
    std::erase_if(matches, [&](const Job* match) { return sole_matches(*match).empty(); });
    for (Job* match : matches) absorb(*job, *match);
  }
  std::erase_if(jobs, [](const Job& job) { return job.processes.empty(); });
}

}  // namespace

std::vector<Job> join_parts(std::vector<Job> parts) {
  std::vector<Job> jobs;
  std::map<std::pair<int, std::string>, std::vector<Job>> by_place;
  for (Job& part : parts)
    (part.is_whole() ? jobs : by_place[{part.world_size(), meeting_of(part).key()}]).push_back(std::move(part));
  for (auto& [place, arrivals] : by_place) Arrivals(std::move(arrivals)).move_jobs_to(jobs);
  join_sole_matches(jobs);
  std::ranges::sort(jobs, {}, &Job::order);
  return jobs;
}

bool bears_on(const Job& other, const Job& part) {
  const Meeting ours = meeting_of(part), theirs = meeting_of(other);
  return !other.is_whole() && other.world_size() == part.world_size() && ours.port == theirs.port &&
         (ours.time ? are_within(ours, theirs, 2 * kLongestWait) : !theirs.time);
}

bool may_complete(const Job& other, const Job& job) {
  return bears_on(other, job) && are_within(meeting_of(other), meeting_of(job), kLongestWait) &&
         are_disjoint(other, job);
}

std::string meeting_place(const Job& job) {
  const Meeting meeting = meeting_of(job);
  return meeting.port.empty() ? meeting.host : meeting.host + ":" + meeting.port;
}

bool knows_when_it_met(const Job& job) { return meeting_of(job).time.has_value(); }

}  // namespace gradblame
