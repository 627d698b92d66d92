#include <algorithm>

#include "analyzer/rules/analyze.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/page.h"
#include "cli/quoting.h"
#include "cli/selection.h"
#include "viz/formats.h"

namespace gradblame::cli {
namespace {

class ReportCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    selection_.declare(arguments);
    declare_quoting(arguments, selection_);
    arguments.choice("--format", format_names(), format_, "Default: by the ending of FILE, or else text");
    arguments.text("-o,--output", "FILE", output_, "Write to this file and not to standard output");
    arguments.choice("--graph", {"folded", "full"}, graph_, "DOT and SVG: modules folded (default), or every op");
    arguments.count("--finding", "N", finding_, "DOT and SVG: draw this finding, from 1 (default: the first)");
    arguments.count("--step", "N", step_, "DOT and SVG: draw this step, from 1");
    arguments.count("--rank", "N", rank_, "DOT and SVG: draw this rank");
    arguments.text("--unfold", "MODULE", unfold_, "DOT and SVG: show the inside of this module; takes globs");
  }

  int execute() override {
    const std::string format = format_.empty() ? format_by_ending(output_, format_names()) : format_;
    const bool chooses_picture = !graph_.empty() || !unfold_.empty() || std::max({finding_, step_, rank_}) >= 0;
    if (chooses_picture && format != "dot" && format != "svg")
      throw std::invalid_argument("--graph, --finding, --step, --rank and --unfold need --format dot or svg");
    const Job job = load_selected_job(selection_);
    const RenderOptions options{.screen = output_.empty() ? screen_of(stdout) : Screen{}, .picture = chosen_picture()};
    const std::string text = render(format, job, selection_.quotes ? analyze_and_quote(job) : analyze(job), options);
    if (output_.empty()) {
      print(stdout, text);
    } else {
      write_file(output_, text, mode_like_traces(job));
    }
    return 0;
  }

 private:
  PictureChoice chosen_picture() const {
    PictureChoice choice{.every_op = graph_ == "full", .unfolded = unfold_};
    if (finding_ >= 0) choice.finding = finding_;
    if (step_ >= 0) choice.step = step_;
    if (rank_ >= 0) choice.rank = rank_;

    return choice;
  }

  Selection selection_;
  std::string format_, output_, graph_, unfold_;
  int finding_ = -1, step_ = -1, rank_ = -1;
};

const bool kReportAdded = add_command<ReportCommand>(
    {20, "report", "Show the diagnosis of a recorded run, finished or not",
     "  gradblame report\n  gradblame report node0/ node1/ --format json -o report.json\n  gradblame report -o "
     "finding.svg\n  gradblame report --graph full --step 3 --rank 1 -o step.dot"});

}  // namespace
}  // namespace gradblame::cli
