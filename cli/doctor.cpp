#include <fmt/core.h>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/package.h"
#include "viz/graphviz.h"
#include "viz/plain_text.h"

namespace gradblame::cli {
namespace {

// The rows that follow come from _doctor.py.
void row(std::string_view state, std::string_view subject, std::string_view text) {
  print(stdout, fmt::format("{:9}{:11}{}\n", state, subject, printable(text)));
}

class DoctorCommand : public Command {
 public:
  void declare(Arguments& arguments) override { tool_.declare(arguments); }

  int execute() override {
    row("ok", "gradblame", fmt::format("{} in {}", GRADBLAME_VERSION, package_folder().string()));
    if (const std::string version = graphviz_version(); !version.empty()) {
      row("ok", "Graphviz", version + ", linked into the program");
    } else {
      row("note", "Graphviz", "reports have no pictures: install libgraphviz-dev and build gradblame again");
    }
    tool_.become({"doctor"});
  }

 private:
  PythonTool tool_;
};

const bool kDoctorAdded =
    add_command<DoctorCommand>({85, "doctor", "Say what recording needs on this machine, and how to get what it lacks",
                                "  gradblame doctor\n  gradblame doctor --python /opt/conda/envs/train/bin/python"});

}  // namespace
}  // namespace gradblame::cli
