#include "analyzer/rules/analyze.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/selection.h"
#include "viz/story_text.h"

namespace gradblame::cli {
namespace {

class WhyCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.text("parameter", "PARAMETER", glob_, "A parameter's name, a module's path, or a glob in quotes");
    arguments.require("parameter");
    selection_.declare(arguments);
    arguments.choice("--format", {"text", "json"}, format_, "Default: text");
  }

  int execute() override {
    const Job job = load_selected_job(selection_);
    const ParameterStories stories = stories_of(job, analyze(job), glob_);
    print(stdout, format_ == "json" ? render_stories_json(stories) : render_stories(stories, screen_of(stdout)));
    return 0;
  }

 private:
  Selection selection_;
  std::string glob_, format_;
};

const bool kWhyAdded =
    add_command<WhyCommand>({40, "why", "Tell a parameter's story: who reads, reaches, reduces and steps it",
                             "  gradblame why head.weight\n  gradblame why 'decoder.*'"});

}  // namespace
}  // namespace gradblame::cli
