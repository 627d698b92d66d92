#include "cli/command.h"
#include "cli/package.h"

namespace gradblame::cli {
namespace {

class BuildCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    tool_.declare(arguments);
    arguments.flag("--force", force_, "Build it again, even if the cache has it");
  }

  int execute() override {
    std::vector<std::string> words{"build"};
    if (force_) words.emplace_back("--force");
    tool_.become(words);
  }

 private:
  PythonTool tool_;
  bool force_ = false;
};

const bool kBuildAdded =
    add_command<BuildCommand>({80, "build", "Compile the recorder for your torch ahead of time, and print its path",
                               "  gradblame build\n  gradblame build --cache /opt/gradblame-cache\n"
                               "  GRADBLAME_CACHE=/opt/gradblame-cache gradblame run -- python train.py"});

}  // namespace
}  // namespace gradblame::cli
