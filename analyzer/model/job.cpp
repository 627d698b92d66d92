#include "analyzer/model/job.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <set>

namespace gradblame {
namespace {

namespace fs = std::filesystem;

std::vector<std::pair<int, fs::path>> numbered_entries(const fs::path& folder, std::string_view prefix,
                                                       std::string_view suffix) {
  std::vector<std::pair<int, fs::path>> found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(prefix) || !name.ends_with(suffix)) continue;
    int number = 0;
    const char* end = name.data() + name.size() - suffix.size();
    const auto parsed = std::from_chars(name.data() + prefix.size(), end, number);
    if (parsed.ec == std::errc() && parsed.ptr == end) found.emplace_back(number, entry.path());
  }
  std::sort(found.begin(), found.end());
  return found;
}

// What the ranks of one attempt have in common, whichever machine they ran on.
std::string rendezvous_of(const Process& process) {
  std::string key = std::to_string(process.world_size);
  for (const char* name : {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID",
                           "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}) {
    const bool is_port = std::string_view(name) == "MASTER_PORT";
    key.append("|").append(is_port && process.trace.property("RANK").empty() ? "" : process.trace.property(name));
  }
  return key;
}

bool has_rank(const Job& job, int rank) {
  return std::any_of(job.processes.begin(), job.processes.end(),
                     [&](const auto& process) { return process->rank == rank; });
}

bool is_whole(const Job& job) { return static_cast<int>(job.processes.size()) >= job.world_size(); }

struct Run {
  int number = 0;
  std::vector<Job> jobs{};
  std::vector<NotJudged> problems{};
};

// Files are numbered as they were created, so a rank that is already taken starts the next job.
void add_process(Run& run, std::unique_ptr<Process> process) {
  const std::string_view attempt = process->trace.property("TORCHELASTIC_RESTART_COUNT");
  const auto fits = [&](const Job& job) {
    return job.world_size() == process->world_size && !has_rank(job, process->rank) &&
           job.processes[0]->trace.property("TORCHELASTIC_RESTART_COUNT") == attempt;
  };
  const auto job = std::find_if(run.jobs.rbegin(), run.jobs.rend(), fits);
  Job& chosen = job != run.jobs.rend() ? *job : run.jobs.emplace_back(Job{.name = {}, .runs = {run.number}});
  chosen.processes.push_back(std::move(process));
}

Run load_run(int number, const fs::path& folder) {
  Run run{number};
  for (const auto& [order, path] : numbered_entries(folder, "process-", trace::kExtension)) {
    try {
      auto process = std::make_unique<Process>(trace::Trace::open(path), path.string());
      if (process->joined || process->backward_count > 0 || !process->wraps.empty()) {
        add_process(run, std::move(process));
      } else if (!process->trace.cut_short().empty()) {
        run.problems.push_back(
            {"cut-short", fmt::format("{} ends before any backward: {}", path.string(), process->trace.cut_short())});
      }
    } catch (const trace::FormatError& error) {
      run.problems.push_back({"unreadable", fmt::format("cannot read {}: {}", path.string(), error.what())});
    }
  }
  return run;
}

bool can_join(const Job& left, const Job& right) {
  return rendezvous_of(*left.processes[0]) == rendezvous_of(*right.processes[0]) &&
         std::none_of(right.processes.begin(), right.processes.end(),
                      [&](const auto& process) { return has_rank(left, process->rank); });
}

// Adds `arriving` to the newest job that lacks its ranks, or as a new one.
void merge(std::vector<Job>& jobs, Job arriving) {
  const std::string rendezvous = rendezvous_of(*arriving.processes[0]);
  const auto last = std::find_if(jobs.rbegin(), jobs.rend(),
                                 [&](const Job& job) { return rendezvous_of(*job.processes[0]) == rendezvous; });
  if (last == jobs.rend() || !can_join(*last, arriving)) {
    jobs.push_back(std::move(arriving));
    return;
  }
  last->runs.insert(arriving.runs.begin(), arriving.runs.end());
  std::move(arriving.processes.begin(), arriving.processes.end(), std::back_inserter(last->processes));
}

[[noreturn]] void explain_empty(const fs::path& folder, const Run& run) {
  if (!run.problems.empty()) throw NoTrace(run.problems[0].message);
  std::string reason(2000, '\0');
  const fs::path note = folder / "not-recorded.txt";
  std::ifstream file;
  if (fs::is_regular_file(fs::symlink_status(note))) file.open(note);
  reason.resize(static_cast<size_t>(file.read(reason.data(), static_cast<std::streamsize>(reason.size())).gcount()));
  if (!reason.empty()) throw NoTrace("nothing was recorded: " + reason);
  throw NoTrace(
      fmt::format("nothing was recorded in {}: no process called backward or joined a process group. A Python that "
                  "runs with -I, -E or -S, or whose PYTHONPATH is replaced, cannot be reached; "
                  "a C++ program must link gradblame::runtime",
                  folder.string()));
}

// One `run` per machine gives one run folder each. Which belong together is decided from the oldest on, by ranks
// and never by clocks, so that a machine which left no trace is not replaced by its trace of an earlier job.
std::vector<Job> load_folder(const fs::path& folder, int wanted) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    throw NoTrace(
        fmt::format("there is no folder {}. Record a run first: gradblame run -- python train.py", folder.string()));
  }
  auto runs = run_folders(folder);
  if (runs.empty() && numbered_entries(folder, "process-", trace::kExtension).empty()) {
    throw NoTrace(fmt::format("{} holds no trace. Record one: gradblame run -o {} -- python train.py", folder.string(),
                              folder.string()));
  }
  if (runs.empty()) runs = {{0, folder}};
  if (wanted == 0) wanted = runs.back().first;
  const auto chosen = std::find_if(runs.begin(), runs.end(), [&](const auto& run) { return run.first == wanted; });
  if (chosen == runs.end())
    throw NoTrace(fmt::format("{} has no run {}; the latest is {}", folder.string(), wanted, runs.back().first));
  Run own = load_run(wanted, chosen->second);
  if (own.jobs.empty()) explain_empty(chosen->second, own);
  std::vector<Job> jobs;
  const bool stands_alone = std::all_of(own.jobs.begin(), own.jobs.end(), is_whole);
  for (const auto& [number, path] : runs) {
    if (number != wanted && stands_alone) continue;
    std::vector<Job> found = number == wanted ? std::move(own.jobs) : load_run(number, path).jobs;
    for (Job& job : found) {
      merge(jobs, std::move(job));
    }
    if (number < wanted) std::erase_if(jobs, is_whole);
  }
  std::erase_if(jobs, [&](const Job& job) { return !job.runs.contains(wanted); });
  for (size_t index = 0; index < jobs.size(); ++index) {
    jobs[index].name = chosen->second.filename().string() + (jobs.size() > 1 ? "." + std::to_string(index + 1) : "");
    jobs[index].problems = own.problems;
  }
  return jobs;
}

}  // namespace

int Job::world_size() const { return processes.empty() ? 0 : processes[0]->world_size; }

std::vector<int> Job::missing_ranks() const {
  std::set<int> present;
  for (const auto& process : processes) present.insert(process->rank);
  std::vector<int> missing;
  for (int rank = 0; rank < world_size(); ++rank) {
    if (!present.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

size_t Job::index_of(const Process& process) const {
  return static_cast<size_t>(
      std::find_if(processes.begin(), processes.end(), [&](const auto& each) { return each.get() == &process; }) -
      processes.begin());
}

std::vector<std::string> Job::parameter_names() const {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const auto& process : processes) {
    for (const Parameter& parameter : process->parameters) {
      if (!parameter.is_buffer && seen.insert(parameter.name).second) names.push_back(parameter.name);
    }
  }
  return names;
}

std::vector<std::pair<int, fs::path>> run_folders(const fs::path& folder) {
  return numbered_entries(folder, "run-", "");
}

std::vector<Job> load_jobs(const std::vector<fs::path>& folders, int run) {
  std::vector<Job> jobs;
  for (const fs::path& folder : folders) {
    for (Job& job : load_folder(folder, run)) merge(jobs, std::move(job));
  }
  for (Job& job : jobs) {
    std::sort(job.processes.begin(), job.processes.end(),
              [](const auto& left, const auto& right) { return left->rank < right->rank; });
  }
  return jobs;
}

}  // namespace gradblame
