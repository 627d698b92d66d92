#include "cli/checking.h"

#include <cstdlib>
#include <fstream>

#include "analyzer/expectations/config.h"
#include "analyzer/expectations/judge.h"
#include "cli/output.h"
#include "viz/ci/formats.h"

namespace gradblame::cli {

void CheckOptions::declare(Arguments& arguments) {
  arguments.choice("--fail-on", all_names<Severity>(), fail_on, "The lowest severity that fails (default: warning)");
  arguments.flag("--strict", strict, "Also fail on parameters that are idle in only some steps");
  arguments.text("--config", "FILE", config,
                 "Default: the nearest gradblame.toml, or pyproject.toml with [tool.gradblame]");
  arguments.flag("--no-config", no_config, "Read no configuration file");
  arguments.flag("--shared-config", shared_config,
                 "The file also covers other programs, so its entries need not match here");
  arguments.flag("--partial-run", partial_run, "The run need not train all that the file lists under must-train");
  arguments.repeated("--expect", "TOML", expect,
                     "More settings, as in --expect 'must-train = [\"*\"]'; may be repeated");
}

bool CheckOptions::any_given() const {
  return !config.empty() || !expect.empty() || !fail_on.empty() || no_config || strict || shared_config || partial_run;
}

Expectations CheckOptions::load() const {
  if (no_config && !config.empty()) throw BadConfig("give either --config or --no-config");
  Expectations expectations{.file_is_shared = shared_config};
  const std::string file =
      !config.empty() || no_config ? config : find_config(std::filesystem::current_path()).string();
  if (!file.empty()) add_expectations(expectations, read_config_text(file), file);
  if (partial_run) expectations.must_train.clear();
  for (const std::string& more : expect) add_expectations(expectations, more, "");
  expectations.fail_on = named<Severity>(fail_on).value_or(expectations.fail_on);
  expectations.strict = expectations.strict || strict;
  return expectations;
}

Analysis::Analysis(const std::function<std::vector<Job>()>& load, const std::function<Report(const Job&)>& analyze) {
  try {
    jobs = load();
  } catch (const NoTrace& error) {
    why_empty = error.what();
  }
  for (const Job& job : jobs) reports.push_back(analyze(job));
}

Verdict Analysis::verdict(const Expectations& expectations) const {
  Verdict verdict = judge(jobs, reports, expectations);
  if (jobs.empty()) verdict.add_gap({GapKind::NoTrace, why_empty});
  return verdict;
}

void announce(const Verdict& verdict, std::FILE* stream, const Screen& screen) {
  const char *in_actions = std::getenv("GITHUB_ACTIONS"), *summary = std::getenv("GITHUB_STEP_SUMMARY");
  if (in_actions != nullptr && std::string_view(in_actions) == "true") {
    print(stream, render_annotations(verdict));
    if (summary != nullptr && *summary != '\0' &&
        !(std::ofstream(summary, std::ios::app) << "\n"
                                                << render_markdown(verdict) << std::flush))
      say(std::string("cannot add to the job summary ") + summary);
  }
  print(stream, render_text(verdict, screen));
}

}  // namespace gradblame::cli
