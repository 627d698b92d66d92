#include "cli/selection.h"

#include <fmt/core.h>

#include <charconv>

#include "cli/output.h"

namespace gradblame::cli {
namespace {

int positive_number(std::string_view text) {
  int number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size() || number < 1) {
    throw NoTrace("--job takes a run's number, as 3, or a run's and a job's, as 3.2");
  }
  return number;
}

}  // namespace

void Selection::declare(Arguments& arguments) {
  arguments.texts("folders", "DIR", folders,
                  "Output folder of `run`, one from each machine, or a trace file (default: gradblame-out)");
  arguments.text("--job", "N", job, "An earlier run, as 3, or one job of a run, as 3.2 (default: the latest)");
}

void declare_quoting(Arguments& arguments, Selection& selection) {
  arguments.flag("--quote", selection.quotes, "Read the findings' lines from the source files, as `run` does");
}

std::vector<Job> load_selected_jobs(const Selection& selection) {
  std::vector<std::filesystem::path> folders(selection.folders.begin(), selection.folders.end());
  if (folders.empty()) folders = {kDefaultFolder};
  std::string_view name = selection.job;
  if (name.starts_with("run-")) name.remove_prefix(4);
  const size_t dot = name.find('.');
  std::vector<Job> jobs = load_jobs(folders, name.empty() ? 0 : positive_number(name.substr(0, dot)));
  if (dot == std::string_view::npos) return jobs;
  const auto index = static_cast<size_t>(positive_number(name.substr(dot + 1)));
  if (index > jobs.size()) throw NoTrace(fmt::format("there is no job {}; that run has {}", name, jobs.size()));
  std::vector<Job> chosen;
  chosen.push_back(std::move(jobs[index - 1]));
  return chosen;
}

Job load_selected_job(const Selection& selection) {
  std::vector<Job> jobs = load_selected_jobs(selection);
  if (jobs.size() > 1)
    say(fmt::format("this is {}, the last of {} jobs; choose another with --job {}", jobs.back().name, jobs.size(),
                    jobs.front().name));
  return std::move(jobs.back());
}

}  // namespace gradblame::cli
