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

class CheckCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    selection_.declare(arguments);
    declare_quoting(arguments, selection_);
    options_.declare(arguments);
    arguments.flag("--write-baseline", writes_baseline_, "Allow today's findings in the configuration file");
    arguments.flag("--pin-trained", pins_trained_, "List there under must-train the parameters that learn today");
    arguments.choice("--format", {"text", "json", "markdown", "sarif", "github"}, format_, "Default: text");
    arguments.text("-o,--output", "FILE", output_, "Write that format here, and the text to standard output");
  }

  int execute() override {
    const Verdict verdict = writes_baseline_ || pins_trained_ ? adopt_run() : judge_with(options_.load());
    if (!output_.empty()) write_file(output_, render_as(format_, verdict), output_mode());
    if (format_ == "text") {
      announce(verdict, stdout, screen_of(stdout));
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

  Verdict adopt_run() {
    if (pins_trained_ && options_.partial_run) throw BadConfig("--pin-trained needs a run that trains the whole model");
    if (options_.no_config)
      throw BadConfig(fmt::format("{} writes a configuration file, so leave out --no-config",
                                  writes_baseline_ ? "--write-baseline" : "--pin-trained"));
    const Expectations before = expectations_so_far();
    Verdict verdict = judge_with(before);
    const std::string file = !options_.config.empty() ? options_.config
                             : before.file.empty()    ? kConfigName
                                                      : before.file;
    const bool existed = fs::exists(file);
    const std::string old_text = existed ? read_config_text(file) : "";
    std::string text = old_text;
    std::vector<std::string> news;
    if (const size_t failing = verdict.count(Standing::Fails); writes_baseline_ && failing > 0) {
      text = with_baseline(std::move(text), file, verdict);
      news.push_back(fmt::format("{} now allows {} more. Replace \"baseline\" there with your reasons", file,
                                 counted(failing, "finding")));
    } else if (writes_baseline_) {
      news.emplace_back("no finding fails, so there is none to allow");
    }
    const std::vector<std::string> trained = patterns_of_trained(analysis_->jobs);
    if (pins_trained_ && !before.must_train.empty()) {
      news.push_back(
          fmt::format("must-train is set at {}, and is left as it is", before.must_train[0].mention.brief()));
    } else if (pins_trained_ && trained.empty()) {
      throw BadConfig("--pin-trained needs a whole run in which something learns, so nothing was written");
    } else if (pins_trained_) {
      text = with_must_train(std::move(text), file, trained);
      news.push_back(fmt::format("{} now says that {} must train", file, listed(trained)));
    } else if (before.must_train.empty() && !trained.empty() && !options_.partial_run) {
      news.push_back(
          fmt::format("a layer that is frozen later would still pass. To pin what trains today ({}), run "
                      "`gradblame check --pin-trained`",
                      listed(trained)));
    }
    if (text != old_text) existed ? rewrite_file(file, encoded_like(file, text)) : write_file(file, text);
    for (const std::string& each : news) say(each);
    if (text == old_text) return verdict;
    options_.config = file;
    return judge_with(options_.load());
  }

  Selection selection_;
  CheckOptions options_;
  std::optional<Analysis> analysis_;
  bool writes_baseline_ = false, pins_trained_ = false;
  std::string format_ = "text", output_;
};

const bool kCheckAdded = add_command<CheckCommand>(
    {30, "check", "Exit with 1 if a run has a finding that is not expected, or 2 if it cannot be judged",
     "  gradblame check\n  gradblame check --write-baseline --pin-trained\n  gradblame check --format sarif -o "
     "gradblame.sarif"});

}  // namespace
}  // namespace gradblame::cli
