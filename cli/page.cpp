#include "cli/page.h"

#include <fstream>

#include "analyzer/stacks/quotes.h"
#include "analyzer/text/wording.h"
#include "cli/output.h"
#include "trace/access.h"
#include "viz/html.h"
#include "viz/plain_text.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;

bool may_replace(const fs::path& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  if (!fs::is_regular_file(status)) return !fs::exists(status);
  std::string start(512, '\0');
  std::ifstream(path).read(start.data(), static_cast<std::streamsize>(start.size()));
  return contains(start, kPageSignature);
}

}  // namespace

mode_t mode_like_traces(const Job& job) {
  mode_t mode = trace::kAnyone;
  for (const auto& process : job.processes) {
    for (const fs::path& file : {fs::path(process->file), Lines::path_beside(process->file),
                                 Lines::path_beside(process->file, Quotes::kExtension)}) {
      std::error_code ignored;
      mode &= static_cast<mode_t>(fs::status(file, ignored).permissions()) | trace::kOwnerOnly;
    }
  }
  return mode;
}

void write_page(const fs::path& output, const Job& job, const Report& report) try {
  const std::string page = render_html(job, report);
  // The jobs of a run that held several are named "run-3.1", "run-3.2".
  const size_t dot = job.name.find('.');
  const bool is_alone = dot == std::string::npos;
  const fs::path latest = output / "report.html";
  const fs::path kept =
      output / job.name.substr(0, dot) / (is_alone ? "report.html" : "report-" + job.name.substr(dot + 1) + ".html");
  const bool keeps = may_replace(kept), replaces = may_replace(latest);
  if (keeps) write_file(kept, page, mode_like_traces(job));
  if (replaces) write_file(latest, page, mode_like_traces(job));
  if (!replaces) say(latest.string() + " is not gradblame's own, so it stays as it is");
  const fs::path& shown = replaces && (is_alone || !keeps) ? latest : kept;
  if (keeps || replaces) print(stderr, "Full report: " + printable(shown.string()) + "\n");
} catch (const std::exception& error) {
  say(std::string("no page was written: ") + error.what());
}

}  // namespace gradblame::cli
