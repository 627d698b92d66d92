#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <system_error>
#include <thread>

#include "analyzer/text/wording.h"
#include "cli/checking.h"
#include "cli/child.h"
#include "cli/finding_watch.h"
#include "cli/hang_watch.h"
#include "cli/output.h"
#include "cli/package.h"
#include "cli/page.h"
#include "cli/quoting.h"
#include "cli/resolve.h"
#include "cli/second_run.h"
#include "viz/text.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;
using std::chrono::seconds;

constexpr int kCannotExecute = 126, kNotFound = 127;  // As in a shell.
constexpr uint64_t kSmallestMaxSize = 1U << 20;
constexpr seconds kGraceBeforeKill{10}, kWaitForOtherMachines{5};

struct RunOptions {
  std::string folder = kDefaultFolder;
  std::vector<std::string> command{};
  std::string values{};
  bool no_source = false, eager = false, kill_on_hang = false, check = false, light = false, stop_on_finding = false;
  uint64_t max_size = 256ULL << 20;
  int silence_seconds = 120;
  int steps = -1;  // No limit.
  CheckOptions checking{};
};

trace::NumberedPath begin_run(const fs::path& output) {
  try {
    return trace::create_run_folder(output);
  } catch (const std::system_error& error) {
    throw std::runtime_error(
        fmt::format("cannot write to {}: {}. Choose another folder with -o", output.string(), error.code().message()));
  }
}

// Empty outside a repository.
std::string current_commit() {
  std::array<char, 65> commit{};
  std::FILE* git = popen("git rev-parse --verify --quiet HEAD 2>/dev/null </dev/null", "re");  // NOLINT(cert-env33-c)
  if (git == nullptr) return {};
  const bool is_read = std::fscanf(git, "%64[0-9a-f]", commit.data()) == 1;
  pclose(git);
  return is_read ? commit.data() : "";
}

void prepare_environment(const RunOptions& options, const fs::path& folder) {
  const char* inherited = std::getenv("PYTHONPATH");
  const std::string boot = (package_folder() / "_boot").string();
  setenv("PYTHONPATH", (inherited != nullptr && *inherited != '\0' ? boot + ":" + inherited : boot).c_str(), 1);
  setenv("GRADBLAME_RUN", folder.c_str(), 1);
  setenv("GRADBLAME_MAX_SIZE", std::to_string(options.max_size).c_str(), 1);
  if (options.no_source) setenv("GRADBLAME_NO_SOURCE", "1", 1);
  if (!options.values.empty()) setenv("GRADBLAME_VALUES", options.values.c_str(), 1);
  if (options.light) setenv("GRADBLAME_LIGHT", "1", 1);
  if (const std::string commit = current_commit(); !commit.empty()) setenv("GRADBLAME_COMMIT", commit.c_str(), 1);
  if (options.eager) setenv("GRADBLAME_EAGER", "1", 1);
  if (options.steps > 0) setenv("GRADBLAME_STEPS", std::to_string(options.steps).c_str(), 1);
}

Analysis analyze_run(const RunOptions& options, int run) {
  return Analysis([&] { return load_jobs({options.folder}, run); }, analyze_and_quote);
}

void write_pages(const RunOptions& options, const Analysis& analysis) {
  for (size_t index = 0; index < analysis.jobs.size(); ++index)
    write_page(options.folder, analysis.jobs[index], analysis.reports[index]);
}

struct End {
  int wait_status = 0;
  bool is_for_finding = false;
  std::set<std::string> findings_in_sight{};
};

End supervise(Child& child, const RunOptions& options, const Expectations& expectations, int run) {
  ToldFindings told;
  HangWatch hangs(options.folder, run, seconds(options.silence_seconds), told);
  FindingWatch findings(options.folder, run, expectations, told);
  for (;;) {
    if (const std::optional<int> status = child.wait(seconds(1))) return {*status, false, told.in_sight()};
    const bool is_hung = hangs.poll(), has_finding = findings.poll(hangs.job_is_active());
    if (is_hung && options.kill_on_hang) {
      say("ending the command, as --kill-on-hang asks");
      return {child.end(kGraceBeforeKill), false, told.in_sight()};
    }
    if ((is_hung || has_finding) && options.stop_on_finding) {
      say("ending the command, as --stop-on-finding asks");
      return {child.end(kGraceBeforeKill), true, told.in_sight()};
    }
  }
}

// For `check` and `report`, also on a machine that cannot see whether these processes still run.
void note_end(const fs::path& folder, int wait_status, bool was_told_to_end) try {
  CommandEnd end{.status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
                 .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
                 .was_told_to_end = was_told_to_end};
  for (const auto& [number, path] : trace::trace_files(folder)) end.traces.insert(path.filename());
  if (end.failed() || !end.traces.empty()) write_file(folder / CommandEnd::kFileName, end.serialize());
} catch (const std::exception&) {
  // The disk is full or the folder is gone, which the traces say too.
}

// The machines of a job end moments apart. Says whether it waited.
bool wait_for_other_machines(const RunOptions& options, const Analysis& analysis) {
  const auto has_ended = [&](int run) {
    return CommandEnd::read_from(fs::path(options.folder) / fmt::format("run-{}", run)).has_value();
  };
  const auto may_run = [](const auto& process) { return !process->exited && process->life != Life::Ended; };
  if (analysis.jobs.empty() || std::ranges::none_of(analysis.jobs.back().processes, may_run)) return false;
  const auto deadline = std::chrono::steady_clock::now() + kWaitForOtherMachines;
  while (!std::ranges::all_of(analysis.jobs.back().runs, has_ended) && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  return true;
}

// Beside a job that trained, one that only joined a group is of no interest.
void drop_idle_jobs(Analysis& analysis) {
  const auto is_idle = [](const Report& report) {
    return report.findings.empty() && std::ranges::all_of(report.ranks, [](const RankSummary& rank) {
             return rank.backwards == 0 && rank.state == RankState::Finished;
           });
  };
  if (std::ranges::all_of(analysis.reports, is_idle)) return;
  for (auto index = std::ssize(analysis.jobs) - 1; index >= 0; --index) {
    if (!is_idle(analysis.reports.begin()[index])) continue;
    analysis.jobs.erase(analysis.jobs.begin() + index);
    analysis.reports.erase(analysis.reports.begin() + index);
  }
}

void print_diagnosis(Analysis& analysis, const Screen& screen) {
  if (analysis.jobs.empty()) say(analysis.why_empty);
  drop_idle_jobs(analysis);
  for (const Report& report : analysis.reports) {
    const std::string heading = analysis.jobs.size() > 1 ? fmt::format("gradblame: job {}\n\n", report.job) : "";
    print(stderr, "\n" + heading + render_text(report, screen));
  }
}

// Neither the page nor the summary may call a run healthy that has just failed on must-train or must-stay-frozen.
void add_violations(const Verdict& verdict, Analysis& analysis) {
  for (Report& report : analysis.reports) {
    auto place = std::ranges::find(report.findings, Severity::Note, &Finding::severity);
    for (const JudgedFinding& judged : verdict.findings) {
      const FindingKind kind = judged.finding.kind;
      if (judged.job == report.job && judged.standing == Standing::Fails &&
          (kind == FindingKind::MustTrain || kind == FindingKind::MustStayFrozen))
        place = std::next(report.findings.insert(place, judged.finding));
    }
  }
}

Outcome print_verdict(Analysis& analysis, const Expectations& expectations, const Screen& screen) {
  const Verdict verdict = analysis.verdict(expectations);
  print(stderr, "\n");
  announce(verdict, stderr, screen);
  add_violations(verdict, analysis);
  return verdict.outcome.value();
}

// One run, with all that its findings ask for and all that bounded this one.
void offer_second_run(const RunOptions& options, const Analysis& analysis) {
  std::set<std::string> wanted;
  for (const Report& report : analysis.reports) {
    for (const Finding& finding : report.findings) {
      if (!finding.rerun_option.empty() && finding.severity != Severity::Note) wanted.emplace(finding.rerun_option);
    }
  }
  if (wanted.empty()) return;
  if (options.eager || wanted.contains(kEager)) wanted = {kEager, kCheckOps};
  if (options.steps > 0) wanted.insert(fmt::format("--steps {}", options.steps));
  if (options.no_source) wanted.insert("--no-source");
  say("for the line, run: " +
      second_run(join({wanted.begin(), wanted.end()}, " "), options.command, isatty(STDERR_FILENO) != 0));
}

void tell_if_steps_were_ignored(const RunOptions& options, const Analysis& analysis) {
  const auto overran = [&](const Job& job) {
    const Process& first = *job.processes[0];
    return first.code.native() != nullptr && first.step_count > static_cast<uint64_t>(options.steps);
  };
  if (options.steps > 0 && std::ranges::any_of(analysis.jobs, overran))
    say("--steps did not end the program: it ends Python programs only");
}

// Under --check a finding decides the exit code, then the command's own failure, then what could not be judged.
int conclude(const RunOptions& options, const Expectations& expectations, int run, const End& end) {
  Outcome outcome = options.check ? Outcome::CouldNotJudge : Outcome::Passed;
  try {
    Analysis analysis = analyze_run(options, run);
    if (wait_for_other_machines(options, analysis)) analysis = analyze_run(options, run);
    tell_if_steps_were_ignored(options, analysis);
    Screen screen = screen_of(stderr);
    screen.shown = end.findings_in_sight;
    if (options.check) {
      outcome = print_verdict(analysis, expectations, screen);
    } else {
      if (options.stop_on_finding) {
        const Verdict verdict = analysis.verdict(expectations);
        if (verdict.count(Standing::Fails) > 0) outcome = Outcome::Failed;
        add_violations(verdict, analysis);
      }
      print_diagnosis(analysis, screen);
    }
    offer_second_run(options, analysis);
    write_pages(options, analysis);
  } catch (const std::exception& error) {
    say(error.what());
  }
  if (end.is_for_finding) outcome = Outcome::Failed;
  return outcome == Outcome::Failed || end.wait_status == 0 ? static_cast<int>(outcome) : end_like(end.wait_status);
}

const char* remedy_for(std::string_view program, bool is_missing) {
  if (is_missing && contains(program, " ")) return "Write the command without quotes around it";
  if (is_missing && contains(program, "=")) return "Set the variable before `gradblame`";
  if (program.ends_with(".py")) return "Put `python` before the script";
  return is_missing ? "Check its name, and that its environment is active"
                    : "Make it executable, or put its interpreter before it";
}

int give_up(const RunOptions& options, const trace::NumberedPath& folder, const std::system_error& error) {
  const bool is_missing = error.code() == std::errc::no_such_file_or_directory;
  say(fmt::format("{}. {}", error.what(), remedy_for(options.command[0], is_missing)));
  // Where there are earlier runs the folder stays, or `check` would pass on the one before this.
  if (folder.number == 1) {
    std::error_code ignored;
    fs::remove(folder.path, ignored);
  } else {
    write_file(folder.path / "not-recorded.txt", error.what());
  }
  return is_missing ? kNotFound : kCannotExecute;
}

void refuse_bad_options(const RunOptions& options) {
  if (options.command.empty())
    throw std::invalid_argument("run needs a command, as in: gradblame run -- python train.py");
  if (options.max_size < kSmallestMaxSize) throw std::invalid_argument("--max-size must be at least 1MB");
  if (options.steps == 0) throw std::invalid_argument("--steps must be at least 1");
  if (!options.check && !options.stop_on_finding && options.checking.any_given())
    throw std::invalid_argument("these options say what to check for, so add --check");
}

// Read now, so that a mistake in the file does not cost a whole run. It never keeps a plain run from starting.
Expectations expectations_for(const RunOptions& options) try {
  return options.checking.load();
} catch (const std::exception&) {
  if (options.check || options.stop_on_finding) throw;
  return {};
}

int run(const RunOptions& options) {
  refuse_bad_options(options);
  const Expectations expectations = expectations_for(options);
  const trace::NumberedPath folder = begin_run(options.folder);
  prepare_environment(options, folder.path);
  std::optional<Child> child;
  try {
    child.emplace(options.command);
  } catch (const std::system_error& error) {
    return give_up(options, folder, error);
  }
  const End end = supervise(*child, options, expectations, folder.number);
  note_end(folder.path, end.wait_status, child->was_told_to_end() || end.is_for_finding);
  resolve_own_run(folder.path);
  return conclude(options, expectations, folder.number, end);
}

class RunCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.text("-o,--output", "DIR", options_.folder, "Where the traces go (default: gradblame-out)");
    arguments.count("--steps", "N", options_.steps, "End a Python program after this many optimizer steps");
    arguments.choice("--values", {"off", "gradients", "ops"}, options_.values,
                     "What is checked for NaN, Inf and zero (default: ops, on a GPU only the likely ones)");
    arguments.flag("--light", options_.light, "Record ops only at first, and again when something changes");
    arguments.flag("--stop-on-finding", options_.stop_on_finding,
                   "End the command at the first fault that is seen and not allowed, and exit with 1");
    arguments.flag("--eager", options_.eager, "Run torch.compile'd code eagerly, to read the values inside it");
    arguments.flag("--no-source", options_.no_source, "Keep source text out of the trace");
    arguments.flag("--kill-on-hang", options_.kill_on_hang, "End the command once it is proven to hang");
    arguments.count("--silence", "SECONDS", options_.silence_seconds,
                    "Show where each rank waits after this long without progress (default: 120)");
    arguments.size("--max-size", options_.max_size, "Cap on each process's trace; old steps go first (default: 256MB)");
    arguments.flag("--check", options_.check, "Judge the run as `check` does, with these options:");
    options_.checking.declare(arguments);
    arguments.command_line(options_.command,
                           "The command follows --. gradblame exits as the command does, unless --check fails.");
  }

  int execute() override { return run(options_); }

 private:
  RunOptions options_;
};

const bool kRunAdded =
    add_command<RunCommand>({10, "run", "Run a command, record its training and print the diagnosis",
                             "  gradblame run -- python train.py\n  gradblame run -- torchrun --nproc-per-node 2 "
                             "train.py\n  gradblame run --check --steps 5 -- python train.py\n  srun gradblame run -o "
                             "/shared/traces -- python train.py"});

}  // namespace
}  // namespace gradblame::cli
