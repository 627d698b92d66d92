#include "cli/resolve.h"

#include <fmt/core.h>
#include <unistd.h>

#include "analyzer/model/run_folders.h"
#include "analyzer/stacks/native_stacks.h"
#include "analyzer/text/wording.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/quoting.h"
#include "resolver/resolver.h"
#include "trace/access.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;

struct Resolution {
  size_t traces = 0;
  std::set<std::string> failures{};
};

Lines lines_so_far(const fs::path& trace_file) {
  try {
    return Lines::read_beside(trace_file);
  } catch (const trace::FormatError&) {
    return {};
  }
}

mode_t mode_for(const Lines& lines, const fs::path& target) {
  std::set<std::string> quoted;
  for (const auto& [place, text] : lines.source) quoted.insert(place.first);
  mode_t mode = trace::kAnyone;
  for (const std::string& file : quoted) mode &= trace::mode_for_quoting(file, target, getegid());
  return mode;
}

Resolution resolve_run(resolver::Resolver& resolver, const fs::path& folder) {
  Resolution resolution;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() != trace::kExtension) continue;
    try {
      const trace::Trace trace = trace::Trace::open(entry.path());
      if (!is_native(trace)) continue;
      ++resolution.traces;
      const Lines before = lines_so_far(entry.path());
      Lines lines = before;
      resolution.failures.merge(resolver.complete(trace, lines));
      if (lines == before) continue;
      const fs::path target = Lines::path_beside(entry.path());
      if (!fs::is_regular_file(fs::symlink_status(target))) fs::remove(target);  // Never write through a link.
      write_file(target, lines.serialize(), mode_for(lines, target));
    } catch (const trace::FormatError& error) {
      resolution.failures.insert(fmt::format("cannot read {}: {}", entry.path().string(), error.what()));
    }
  }
  return resolution;
}

class ResolveCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.text("folder", "DIR", folder_, "Output folder, or one run's folder in it (default: gradblame-out)");
    arguments.texts("--binary", "FILE", binaries_, "Where a binary that ran is now, if it was moved or stripped");
  }

  // Every run, because ranks that were started directly have one each. Only the latest decides the exit code.
  int execute() override {
    if (!fs::is_directory(folder_)) throw NoTrace(fmt::format("there is no folder {}", folder_));
    auto runs = trace::run_folders(folder_);
    if (runs.empty()) runs = {{0, folder_}};
    resolver::Resolver resolver(binaries_);
    size_t traces = 0;
    Resolution latest;
    for (const auto& [number, folder] : runs) {
      latest = resolve_run(resolver, folder);
      if (latest.traces > 0) quote_run(number);
      traces += latest.failures.empty() ? latest.traces : 0;
      for (const std::string& failure : latest.failures) say(fmt::format("{}: {}", folder.string(), failure));
    }
    if (!latest.failures.empty()) return kCouldNotJudge;
    say(traces == 0 ? fmt::format("{} holds no trace of a C++ program, so there is nothing to resolve", folder_)
                    : fmt::format("{} resolved", counted(traces, "trace")));
    return 0;
  }

 private:
  void quote_run(int number) const try {
    for (const Job& job : load_jobs({folder_}, number)) analyze_and_quote(job);
  } catch (const NoTrace&) {
    // It did not train, so it has no finding.
  }

  std::string folder_ = kDefaultFolder;
  std::vector<std::string> binaries_;
};

const bool kResolveAdded = add_command<ResolveCommand>(
    {70, "resolve", "Add the source lines to the trace of a C++ program that was started directly",
     "  ./train; gradblame resolve && gradblame report\n  gradblame resolve traces/ --binary build/train"});

}  // namespace

void resolve_own_run(const fs::path& run_folder) noexcept {
  try {
    resolver::Resolver resolver;
    resolve_run(resolver, run_folder);
  } catch (const std::exception& error) {
    say(fmt::format("cannot add source lines to the trace: {}", error.what()));
  }
}

}  // namespace gradblame::cli
