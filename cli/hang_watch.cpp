#include "cli/hang_watch.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "analyzer/model/run_folders.h"
#include "cli/output.h"
#include "cli/page.h"
#include "cli/quoting.h"
#include "cli/resolve.h"
#include "viz/text.h"

namespace gradblame::cli {
namespace {

constexpr std::chrono::seconds kQuietBeforeLooking{3};
constexpr std::chrono::seconds kBetweenLooks{4};

bool is_local(int descriptor) {
  struct statfs system {};
  if (fstatfs(descriptor, &system) != 0) return true;
  const auto type = static_cast<unsigned long>(system.f_type);
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == BTRFS_SUPER_MAGIC || type == TMPFS_MAGIC ||
         type == OVERLAYFS_SUPER_MAGIC;
}

}  // namespace

HangWatch::HangWatch(std::filesystem::path folder, int run, std::chrono::seconds long_silence, ToldFindings& told)
    : folder_(std::move(folder)),
      run_folder_(folder_ / fmt::format("run-{}", run)),
      run_(run),
      long_silence_(long_silence),
      looker_(kBetweenLooks),
      told_(told) {}

// Reads only each file's header. On a network file system it also flushes, so that other machines see the tail.
std::string HangWatch::progress() const {
  std::string states;
  for (const auto& [number, path] : trace::trace_files(run_folder_)) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) continue;
    trace::FileHeader header;
    if (read(descriptor, &header, sizeof header) == sizeof header) states += std::to_string(header.tail_state) + " ";
    if (!is_local(descriptor)) fdatasync(descriptor);
    close(descriptor);
  }
  return states;
}

bool HangWatch::poll() {
  const Clock::time_point now = Clock::now();
  if (std::string current = progress(); current != last_progress_) {
    last_progress_ = std::move(current);
    last_change_ = now;
    proven_ = shown_whereabouts_ = false;
  }
  if (const std::optional<std::string> proof = looker_.collect()) {
    proven_ = !proof->empty() && last_change_ < looker_.began();
    if (proven_) told_.add(*proof);
  }
  if (!proven_ && !last_progress_.empty() && !job_is_active() && looker_.is_due()) {
    const bool after_long_silence = !shown_whereabouts_ && now - last_change_ >= long_silence_;
    shown_whereabouts_ = shown_whereabouts_ || after_long_silence;
    // A job that has stood still for so long has little to lose.
    looker_.start([&] { return explain(after_long_silence); },
                  after_long_silence ? Looker::kUnlimited : Looker::kMostBytes);
  }
  return proven_;
}

bool HangWatch::job_is_active() const {
  return !last_progress_.empty() && Clock::now() - last_change_ < kQuietBeforeLooking;
}

std::string HangWatch::explain(bool after_long_silence) const {
  resolve_own_run(run_folder_);
  const std::vector<Job> jobs =
      load_jobs({folder_}, run_, after_long_silence ? trace::Extent::Whole : looker_.extent());
  const Job& job = jobs.back();
  const auto is_running = [](const auto& process) { return process->life != Life::Ended && !process->exited; };
  if (job.world_size() < 2 || std::none_of(job.processes.begin(), job.processes.end(), is_running)) return "";
  const Report report = analyze_and_quote(job);
  const auto found = std::find_if(report.findings.begin(), report.findings.end(),
                                  [](const Finding& finding) { return finding.blocks_ranks; });
  if (found != report.findings.end()) {
    print(stderr,
          "\ngradblame: the job hangs, and this is why.\n\n" + render_finding(*found, screen_of(stderr)) + "\n");
    write_page(folder_, job, report);
    return gist_of(*found);
  }
  if (after_long_silence) {
    say(fmt::format("nothing has happened for {} s. No mismatch is proven, so a rank may only be slow.",
                    long_silence_.count()));
    print(stderr, render_whereabouts(report, screen_of(stderr)));
  }
  return "";
}

}  // namespace gradblame::cli
