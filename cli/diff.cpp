#include "analyzer/rules/analyze.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/selection.h"
#include "viz/comparison_formats.h"

namespace gradblame::cli {
namespace {

class DiffCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.text("first", "DIR", first_, "An output folder, or one run's folder in it");
    arguments.text("second", "DIR", second_, "The same, of the run to compare with it");
    arguments.require("first");
    arguments.require("second");
    arguments.repeated("--job", "N", jobs_,
                       "A run, as 3, or one job of it, as 3.2: once for both folders, or once for each");
    arguments.choice("--format", {"text", "json", "markdown"}, format_, "Default: text");
  }

  int execute() override {
    if (jobs_.size() > 2) throw std::invalid_argument("give --job once for both folders, or once for each");
    if (jobs_.empty()) jobs_.emplace_back();
    const Comparison comparison = compare_runs(judge(first_, jobs_.front()), judge(second_, jobs_.back()));
    print(stdout, format_ == "json"       ? render_json(comparison)
                  : format_ == "markdown" ? render_markdown(comparison)
                                          : render_text(comparison, screen_of(stdout)));
    return static_cast<int>(comparison.outcome());
  }

 private:
  static JudgedRun judge(const std::string& folder, const std::string& job) {
    JudgedRun run{load_selected_jobs({{folder}, job}), {}};
    for (const Job& each : run.jobs) run.reports.push_back(analyze(each));
    return run;
  }

  std::string first_, second_, format_;
  std::vector<std::string> jobs_;
};

const bool kDiffAdded = add_command<DiffCommand>(
    {36, "diff", "Tell how two runs differ in what they train, and the line behind each difference",
     "  gradblame diff gradblame-out/run-1 gradblame-out/run-2\n  gradblame diff main-out branch-out --format "
     "markdown"});

}  // namespace
}  // namespace gradblame::cli
