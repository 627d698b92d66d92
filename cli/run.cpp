#include <fmt/core.h>

#include <cstdlib>
#include <system_error>

#include "analyzer/analyze.h"
#include "cli/child.h"
#include "cli/command.h"
#include "cli/hang_watch.h"
#include "cli/output.h"
#include "cli/package.h"
#include "cli/resolve.h"
#include "viz/formats.h"
#include "viz/text.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;
using std::chrono::seconds;

constexpr int kCannotExecute = 126, kNotFound = 127;  // As in a shell.
constexpr uint64_t kSmallestMaxSize = 1U << 20;
constexpr int kSecondsBeforeKill = 30;

struct RunOptions {
  std::string folder = kDefaultFolder;
  std::vector<std::string> command{};
  bool no_source = false, eager = false, kill_on_hang = false;
  uint64_t max_size = 256ULL << 20;
  int silence_seconds = 120;
};

struct RunFolder {
  int number;
  fs::path path;
};

// Creating a folder is atomic, also on a shared file system, so no two runs get the same one.
RunFolder create_run_folder(const fs::path& output) {
  std::error_code error;
  fs::create_directories(output, error);
  const auto earlier = run_folders(output);
  for (int number = earlier.empty() ? 1 : earlier.back().first + 1; !error; ++number) {
    const fs::path path = fs::absolute(output) / fmt::format("run-{}", number);
    if (fs::create_directory(path, error)) return {number, path};
  }
  throw std::runtime_error(
      fmt::format("cannot write to {}: {}. Choose another folder with -o", output.string(), error.message()));
}

void prepare_environment(const RunOptions& options, const fs::path& folder) {
  const char* inherited = std::getenv("PYTHONPATH");
  const std::string boot = (package_folder() / "_boot").string();
  setenv("PYTHONPATH", (inherited != nullptr && *inherited != '\0' ? boot + ":" + inherited : boot).c_str(), 1);
  setenv("GRADBLAME_RUN", folder.c_str(), 1);
  setenv("GRADBLAME_MAX_SIZE", std::to_string(options.max_size).c_str(), 1);
  if (options.no_source) setenv("GRADBLAME_NO_SOURCE", "1", 1);
  if (options.eager) setenv("GRADBLAME_EAGER", "1", 1);
}

int supervise(Child& child, const RunOptions& options, int run) {
  HangWatch watch(options.folder, run, seconds(options.silence_seconds));
  for (int hung_for = 0;;) {
    if (const std::optional<int> status = child.wait(seconds(1))) return *status;
    if ((hung_for == 0 && !watch.poll()) || !options.kill_on_hang) continue;
    if (hung_for == 0) say("ending the command, as --kill-on-hang asks");
    if (hung_for == 0 || hung_for == kSecondsBeforeKill) child.send(hung_for == 0 ? SIGTERM : SIGKILL);
    ++hung_for;
  }
}

void print_diagnosis(const RunOptions& options, int run) {
  const std::vector<Job> jobs = load_jobs({options.folder}, run);
  for (const Job& job : jobs) {
    const std::string heading = jobs.size() > 1 ? fmt::format("gradblame: job {}\n\n", job.name) : "";
    print(stderr, "\n" + heading + render_text(analyze(job), wants_colour(stderr)));
  }
}

int run(const RunOptions& options) {
  if (options.command.empty())
    throw std::invalid_argument("run needs a command, as in: gradblame run -- python train.py");
  if (options.max_size < kSmallestMaxSize) throw std::invalid_argument("--max-size must be at least 1MB");
  const RunFolder folder = create_run_folder(options.folder);
  prepare_environment(options, folder.path);
  std::optional<Child> child;
  try {
    child.emplace(options.command);
  } catch (const std::system_error& error) {
    fs::remove(folder.path);
    const bool is_script = options.command[0].ends_with(".py");
    say(fmt::format(
        "{}. {}", error.what(),
        is_script ? "Put `python` before the script" : "Check its name, and that its environment is active"));
    return error.code() == std::errc::no_such_file_or_directory ? kNotFound : kCannotExecute;
  }
  const int status = supervise(*child, options, folder.number);
  resolve_own_run(folder.path);
  try {
    print_diagnosis(options, folder.number);
  } catch (const std::exception& error) {
    say(error.what());
  }
  return end_like(status);
}

class RunCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.text("-o,--output", "DIR", options_.folder, "Where the traces go (default: gradblame-out)");
    arguments.flag("--eager", options_.eager, "Run torch.compile'd code eagerly, to see inside it");
    arguments.flag("--no-source", options_.no_source, "Keep source text out of the trace");
    arguments.flag("--kill-on-hang", options_.kill_on_hang, "End the command once it is proven to hang");
    arguments.count("--silence", "SECONDS", options_.silence_seconds,
                    "Show where each rank waits after this long without progress (default: 120)");
    arguments.size("--max-size", options_.max_size,
                   "Cap on each process's trace; old repeats go first (default: 256MB)");
    arguments.command_line(options_.command, "The command follows --. gradblame exits as the command does.");
  }

  int execute() override { return run(options_); }

 private:
  RunOptions options_;
};

const bool kAdded =
    add_command<RunCommand>({10, "run", "Run a command, record its training and print the diagnosis",
                             "  gradblame run -- python train.py\n  gradblame run -- torchrun --nproc-per-node 2 "
                             "train.py\n  srun gradblame run -o /shared/traces -- python train.py"});

}  // namespace
}  // namespace gradblame::cli
