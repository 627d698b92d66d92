#include <fmt/core.h>

#include "analyzer/expectations/baseline.h"
#include "analyzer/expectations/config.h"
#include "analyzer/rules/analyze.h"
#include "analyzer/text/wording.h"
#include "cli/checking.h"
#include "cli/output.h"
#include "cli/page.h"
#include "cli/quoting.h"
#include "cli/selection.h"
#include "cli/users_file.h"
#include "trace/access.h"
#include "viz/ci/formats.h"
#include "viz/json.h"

namespace gradblame::cli {
namespace {

namespace fs = std::filesystem;

std::string render_as(const std::string& format, const Verdict& verdict) {
  if (format == "json") return render_json(verdict);
  if (format == "markdown") return render_markdown(verdict);
  if (format == "sarif") return render_sarif(verdict);
  return format == "github" ? render_annotations(verdict) : render_text(verdict, Screen{});
}

void write_baseline(const std::string& file, const Verdict& verdict) {
  const bool existed = fs::exists(file);
  const std::string text = with_baseline(existed ? read_config_text(file) : "", file, verdict);
  existed ? rewrite_file(file, encoded_like(file, text)) : write_file(file, text);
  say(fmt::format("{} now allows {} more. Replace \"baseline\" there with your reasons", file,
                  counted(verdict.count(Standing::Fails), "finding")));
}

class CheckCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    selection_.declare(arguments);
    declare_quoting(arguments, selection_);
    options_.declare(arguments);
    arguments.flag("--write-baseline", writes_baseline_, "Allow today's findings in the configuration file");
    arguments.choice("--format", {"text", "json", "markdown", "sarif", "github"}, format_, "Default: text");
    arguments.text("-o,--output", "FILE", output_, "Write that format here, and the text to standard output");
  }

  int execute() override {
    const Verdict verdict = writes_baseline_ ? adopt_findings() : judge_with(options_.load());
    if (!output_.empty()) write_file(output_, render_as(format_, verdict), output_mode());
    if (format_ == "text") {
      announce(verdict, stdout);
    } else {
      print(stdout, output_.empty() ? render_as(format_, verdict) : render_text(verdict, screen_of(stdout)));
    }
    return static_cast<int>(verdict.outcome.value());
  }

 private:
  Verdict judge_with(const Expectations& expectations) {
    if (!analysis_)
      analysis_.emplace([&] { return load_selected_jobs(selection_); },
                        selection_.quotes ? analyze_and_quote : analyze);
    return analysis_->verdict(expectations);
  }

  mode_t output_mode() const {
    mode_t mode = trace::kAnyone;
    for (const Job& job : analysis_->jobs) mode &= mode_like_traces(job);
    return mode;
  }

  // The file that the baseline is for need not exist yet, nor have gradblame's table.
  Expectations expectations_so_far() const {
    try {
      if (options_.config.empty() || fs::exists(options_.config)) return options_.load();
    } catch (const NoSection&) {
    }
    CheckOptions without_file = options_;
    without_file.config.clear();
    without_file.no_config = true;
    return without_file.load();
  }

  Verdict adopt_findings() {
    if (options_.no_config) throw BadConfig("--write-baseline writes a configuration file, so leave out --no-config");
    Verdict verdict = judge_with(expectations_so_far());
    if (verdict.count(Standing::Fails) == 0) {
      say("no finding fails, so nothing was written");
      return verdict;
    }
    if (options_.config.empty()) options_.config = verdict.config.empty() ? kConfigName : verdict.config;
    write_baseline(options_.config, verdict);
    return judge_with(options_.load());
  }

  Selection selection_;
  CheckOptions options_;
  std::optional<Analysis> analysis_;
  bool writes_baseline_ = false;
  std::string format_ = "text", output_;
};

const bool kCheckAdded = add_command<CheckCommand>(
    {30, "check", "Exit with 1 if a run has a finding that is not expected, or 2 if it cannot be judged",
     "  gradblame check\n  gradblame check --write-baseline\n  gradblame check --format sarif -o gradblame.sarif"});

}  // namespace
}  // namespace gradblame::cli
