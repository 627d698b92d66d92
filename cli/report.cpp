#include "analyzer/analyze.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/selection.h"
#include "viz/formats.h"

namespace gradblame::cli {
namespace {

class ReportCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    selection_.declare(arguments);
    arguments.choice("--format", format_names(), format_, "Default: text");
    arguments.text("-o,--output", "FILE", output_, "Write to this file and not to standard output");
  }

  int execute() override {
    const Job job = load_selected_job(selection_);
    const RenderOptions options{.colour = output_.empty() && wants_colour(stdout)};
    const std::string text = render(format_, job, analyze(job), options);
    if (output_.empty()) {
      print(stdout, text);
    } else {
      write_file(output_, text);
    }
    return 0;
  }

 private:
  Selection selection_;
  std::string format_ = "text", output_;
};

const bool kAdded =
    add_command<ReportCommand>({20, "report", "Show the diagnosis of a recorded run, finished or not",
                                "  gradblame report\n  gradblame report node0/ node1/ --format json -o report.json"});

}  // namespace
}  // namespace gradblame::cli
