#include "cli/quoting.h"

#include <unistd.h>

#include <cstdlib>

#include "analyzer/rules/analyze.h"
#include "analyzer/stacks/quotes.h"
#include "cli/output.h"
#include "trace/access.h"

namespace gradblame::cli {
namespace {

void store_quotes(const Process& process) try {
  Quotes& quotes = process.code.quotes();
  if (quotes.files_read().empty()) return;
  const std::filesystem::path target = Lines::path_beside(process.file, Quotes::kExtension);
  auto mode = static_cast<mode_t>(std::filesystem::status(process.file).permissions());
  if (is_regular_file(symlink_status(target))) {
    mode &= static_cast<mode_t>(status(target).permissions());
  } else {
    remove(target);  // Never write through a link.
  }
  for (const auto& file : quotes.files_read()) mode &= trace::mode_for_quoting(file, target, getegid());
  write_file(target, quotes.all().serialize(), mode);
} catch (const std::exception&) {
  // The folder is full or read-only. Later reports show the masked lines.
}

}  // namespace

Report analyze_with_source(const Job& job) {
  const char* cells = std::getenv("GRADBLAME_CELLS");  // Set by the Python interface.
  for (const auto& process : job.processes) process->code.quotes().allow_reading(cells != nullptr ? cells : "");
  return analyze(job);
}

Report analyze_and_quote(const Job& job) {
  Report report = analyze_with_source(job);
  for (const auto& process : job.processes) store_quotes(*process);
  return report;
}

}  // namespace gradblame::cli
