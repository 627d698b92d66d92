#include "analyzer/model/run_folders.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "analyzer/lore/errors.h"
#include "analyzer/model/ending.h"
#include "analyzer/model/parallel.h"
#include "analyzer/model/rendezvous.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

namespace fs = std::filesystem;

struct Run {
  std::vector<Job> jobs{};
  std::vector<NotJudged> problems{};
  std::optional<CommandEnd> command_end{};
  // How the first of the processes that did not get to train ended, if badly. A loader's worker is killed when done.
  std::string early_failure{}, early_kill{};
};

void note_idle_process(Run& run, const Process& process) {
  if (!process.trace.cut_short().empty()) {
    return run.problems.push_back(
        {GapKind::CutShort, fmt::format("{} ends before any backward: {}", process.file, process.trace.cut_short())});
  }
  const Ending ending = ending_of(process);
  std::string& told = ending == Ending::Killed ? run.early_kill : run.early_failure;
  if (told.empty() && ending != Ending::Finished && ending != Ending::Running && ending != Ending::Unknown)
    told = ending_phrase(process);
}

bool met_nan_before(const Process& process, const Failure& failure) {
  constexpr Ordinal kLookBack = 10'000;
  bool has_met = false;
  process.trace.visit(failure.ordinal - std::min(failure.ordinal - 1, kLookBack), failure.ordinal,
                      [&](Ordinal, const Event& event) {
                        has_met |= event.kind == Kind::OpValues && !event.outputs.empty() &&
                                   event.outputs[0].has(Operand::kNaN) && event.outputs[0].has(Operand::kRequiresGrad);
                      });
  return has_met;
}

// Autograd, or a check for NaN, may refuse the very first forward. And inference may build graphs by mistake.
bool has_begun_to_train(const Process& process) {
  const Failure* failure = process.fatal_failure();
  return process.joined || process.backward_count > 0 || !process.wraps.empty() ||
         std::ranges::any_of(process.piles, &GraphPile::is_growing) ||
         (failure != nullptr && (is_autograds_refusal(failure->message) || met_nan_before(process, *failure)));
}

// It called a model again and again, so its graphs would have shown had they piled up.
bool has_served(const Process& process) {
  constexpr Ordinal kLookBack = 1'000'000;
  const Ordinal end = process.trace.end();
  std::unordered_map<TensorId, uint64_t> reads;
  bool has_many = false;
  process.trace.visit(end - std::min(end - 1, kLookBack), end, [&](Ordinal, const Event& event) {
    for (const Operand& input : event.inputs) {
      if (event.kind == Kind::Op && input.has(Operand::kRequiresGrad))
        has_many |= ++reads[input.id] >= 2 * GraphPile::kFewestInInference;
    }
  });
  return has_many;
}

struct Loaded {
  std::unique_ptr<Process> process{};
  std::string problem{};  // If there is none.
};

std::vector<Loaded> load_processes(const std::vector<trace::NumberedPath>& files, trace::Extent extent) {
  const auto pool = std::make_shared<trace::Pool>();
  std::vector<Loaded> loaded(files.size());
  for_each_in_parallel(files.size(), [&](size_t index) {
    const fs::path& path = files[index].path;
    try {
      loaded[index].process = std::make_unique<Process>(trace::Trace::open(path, pool, extent), path.string());
    } catch (const trace::FormatError& error) {
      loaded[index].problem = fmt::format("cannot read {}: {}", path.string(), error.what());
    }
  });
  return loaded;
}

Run load_run(size_t source, int number, const fs::path& folder, trace::Extent extent) {
  // Read first: a process that it speaks of has written all that it will.
  Run run{.command_end = CommandEnd::read_from(folder)};
  std::vector<Job> serving;  // Beside training, they are only its helpers.
  const std::vector<trace::NumberedPath> files = trace::trace_files(folder);
  std::vector<Loaded> loaded = load_processes(files, extent);
  for (size_t index = 0; index < files.size(); ++index) {
    const auto& [order, path] = files[index];
    auto& [process, problem] = loaded[index];
    if (!process) {
      run.problems.push_back({GapKind::Unreadable, std::move(problem)});
      continue;
    }
    if (process->life == Life::Unknown && run.command_end && run.command_end->traces.contains(path.filename()))
      process->life = Life::Ended;
    const bool trains = has_begun_to_train(*process);
    if (!trains) note_idle_process(run, *process);
    if (!trains && (!run.jobs.empty() || ending_of(*process) != Ending::Finished || !has_served(*process))) continue;
    std::vector<Job>& jobs = trains ? run.jobs : serving;
    jobs.push_back({.name = {}, .runs = {number}, .order = {source, number, order}});
    jobs.back().processes.push_back(std::move(process));
  }
  run.jobs = join_parts(std::move(run.jobs.empty() ? serving : run.jobs));
  return run;
}

[[noreturn]] void explain_empty(const fs::path& folder, const Run& run) {
  if (!run.problems.empty()) throw NoTrace(run.problems[0].message);
  constexpr size_t kLongestReason = 2000;
  std::string reason(kLongestReason, '\0');
  const fs::path note = folder / "not-recorded.txt";
  std::ifstream file;
  if (std::error_code error; fs::is_regular_file(fs::symlink_status(note, error))) file.open(note);
  reason.resize(static_cast<size_t>(file.read(reason.data(), static_cast<std::streamsize>(reason.size())).gcount()));
  if (!reason.empty()) throw NoTrace("nothing was recorded: " + reason);
  const bool command_failed = run.command_end && run.command_end->failed();
  const std::string& ending = run.early_failure.empty() && command_failed ? run.early_kill : run.early_failure;
  if (!ending.empty())
    throw NoTrace("there are no gradients to judge: before its first backward, the program " + ending);
  if (command_failed)
    throw NoTrace(fmt::format("there are no gradients to judge: the command {} before any backward was recorded",
                              run.command_end->phrase()));
  if (!trace::trace_files(folder).empty())
    throw NoTrace("nothing was recorded: no process called backward or joined a process group");
  throw NoTrace(
      fmt::format("nothing was recorded in {}: no process called backward or joined a process group. A Python that "
                  "runs with -I, -E or -S, or whose PYTHONPATH is replaced, cannot be reached; "
                  "a C++ program must link gradblame::runtime",
                  folder.string()));
}

// One `run` for each machine gives one run folder each.
std::vector<Job> with_other_parts(std::vector<Job> own, size_t source, int wanted,
                                  const std::vector<trace::NumberedPath>& runs, trace::Extent extent) {
  std::vector<Job> parts;
  for (const auto& [number, path] : runs) {
    for (Job& other : number == wanted ? std::vector<Job>() : load_run(source, number, path, extent).jobs) {
      if (std::ranges::any_of(own, [&](const Job& part) { return bears_on(other, part); }))
        parts.push_back(std::move(other));
    }
    // Traces that have no time are joined in the order of their folders, so earlier jobs need not stay in memory.
    if (number >= wanted || std::ranges::any_of(parts, knows_when_it_met)) continue;
    parts = join_parts(std::move(parts));
    std::erase_if(parts, std::mem_fn(&Job::is_whole));
  }
  std::ranges::move(own, std::back_inserter(parts));
  return join_parts(std::move(parts));
}

NotJudged describe_lookalike(const fs::path& folder, const Job& job, const Job& other) {
  std::vector<std::string> names, paths;
  for (const int run : job.runs) paths.push_back((folder / fmt::format("run-{}", run)).string());
  for (const int run : other.runs) paths.push_back((folder / names.emplace_back(fmt::format("run-{}", run))).string());
  const std::string doubt =
      meeting_place(other) == meeting_place(job)
          ? "they may be of another attempt"
          : fmt::format("they met at {} and these at {}", meeting_place(other), meeting_place(job));
  return {GapKind::AmbiguousJob, fmt::format("whether the ranks in {} are the missing ones: {}", listed(names), doubt),
          "if they are, run `gradblame report " + join(paths, " ") + "`"};
}

std::vector<Job> load_folder(const fs::path& folder, size_t source, int wanted, trace::Extent extent) {
  std::error_code error;
  if (!fs::exists(folder, error)) {
    throw NoTrace(
        fmt::format("there is no folder {}. Record a run first: gradblame run -- python train.py", folder.string()));
  }
  auto runs = trace::run_folders(folder);
  if (runs.empty() && trace::trace_files(folder).empty()) {
    throw NoTrace(fmt::format("{} holds no trace. Record one: gradblame run -o {} -- python train.py", folder.string(),
                              folder.string()));
  }
  if (runs.empty()) runs = {{0, folder}};
  if (wanted == 0) wanted = runs.back().number;
  const auto chosen = std::find_if(runs.begin(), runs.end(), [&](const auto& run) { return run.number == wanted; });
  if (chosen == runs.end())
    throw NoTrace(fmt::format("{} has no run {}; the latest is {}", folder.string(), wanted, runs.back().number));
  Run own = load_run(source, wanted, chosen->path, extent);
  if (own.jobs.empty()) explain_empty(chosen->path, own);
  std::vector<Job> jobs = std::ranges::all_of(own.jobs, &Job::is_whole)
                              ? std::move(own.jobs)
                              : with_other_parts(std::move(own.jobs), source, wanted, runs, extent);
  const auto is_foreign = [&](const Job& job) { return !job.runs.contains(wanted); };
  for (Job& job : jobs) {
    if (is_foreign(job) || job.is_whole()) continue;
    const auto other = std::ranges::find_if(jobs, [&](const Job& each) { return may_complete(each, job); });
    if (other != jobs.end() && is_foreign(*other)) job.lookalike = describe_lookalike(folder, job, *other);
  }
  std::erase_if(jobs, is_foreign);
  for (size_t index = 0; index < jobs.size(); ++index) {
    jobs[index].name = chosen->path.filename().string() + (jobs.size() > 1 ? "." + std::to_string(index + 1) : "");
    jobs[index].problems = own.problems;
  }
  jobs.back().command_end = own.command_end;
  jobs.back().early_failure = own.early_failure;
  return jobs;
}

}  // namespace

std::vector<Job> load_jobs(const std::vector<fs::path>& folders, int run, trace::Extent extent) {
  std::vector<Job> jobs;
  for (size_t source = 0; source < folders.size(); ++source)
    std::ranges::move(load_folder(folders[source], source, run, extent), std::back_inserter(jobs));
  if (folders.size() > 1) jobs = join_parts(std::move(jobs));
  for (Job& job : jobs) std::ranges::sort(job.processes, {}, [](const auto& process) { return process->rank; });
  return jobs;
}

}  // namespace gradblame
