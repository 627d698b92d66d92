#include "analyzer/rules/analyze.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/page.h"
#include "cli/selection.h"
#include "viz/comparison_formats.h"
#include "viz/value_formats.h"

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
    arguments.flag("--values", by_values_, "Compare the weights, data, forward, gradients and updates themselves");
    arguments.choice("--format", {"text", "json", "markdown", "html"}, format_,
                     "Default: by the ending of FILE, or else text. html needs --values");
    arguments.text("-o,--output", "FILE", output_, "Write to this file and not to standard output");
  }

  int execute() override {
    if (jobs_.size() > 2) throw std::invalid_argument("give --job once for both folders, or once for each");
    if (jobs_.empty()) jobs_.emplace_back();
    if (format_.empty()) format_ = format_by_ending(output_, {"json", "markdown", "html"});
    if (format_ == "html" && !by_values_) throw std::invalid_argument("--format html needs --values");
    if (by_values_) return compare_by_values();
    const JudgedRun first = judge(first_, jobs_.front()), second = judge(second_, jobs_.back());
    const Comparison comparison = compare_runs(first, second);
    write(rendered(comparison), first.jobs.back(), second.jobs.back());
    return static_cast<int>(comparison.outcome());
  }

 private:
  int compare_by_values() const {
    const Job first = load_selected_job({{first_}, jobs_.front()}),
              second = load_selected_job({{second_}, jobs_.back()});
    const ValueComparison comparison = compare_values(first, second);
    write(format_ == "html" ? render_html(comparison, first, second) : rendered(comparison), first, second);
    return static_cast<int>(comparison.outcome());
  }

  template <class Result>
  std::string rendered(const Result& result) const {
    return format_ == "json"       ? render_json(result)
           : format_ == "markdown" ? render_markdown(result)
                                   : render_text(result, output_.empty() ? screen_of(stdout) : Screen{});
  }

  void write(const std::string& text, const Job& first, const Job& second) const {
    if (output_.empty()) return print(stdout, text);
    write_file(output_, text, mode_like_traces(first) & mode_like_traces(second));
  }

  static JudgedRun judge(const std::string& folder, const std::string& job) {
    JudgedRun run{load_selected_jobs({{folder}, job}), {}};
    for (const Job& each : run.jobs) run.reports.push_back(analyze(each));
    return run;
  }

  std::string first_, second_, format_, output_;
  bool by_values_ = false;
  std::vector<std::string> jobs_;
};

const bool kDiffAdded = add_command<DiffCommand>(
    {36, "diff", "Tell how two runs differ in what they train or compute, and the line behind it",
     "  gradblame diff gradblame-out/run-1 gradblame-out/run-2\n  gradblame diff main-out branch-out --format "
     "markdown\n  gradblame diff --values one-gpu-out eight-gpus-out -o diff.html"});

}  // namespace
}  // namespace gradblame::cli
