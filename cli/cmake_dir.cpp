#include "cli/command.h"
#include "cli/output.h"
#include "cli/package.h"

namespace gradblame::cli {
namespace {

class CmakeDirCommand : public Command {
 public:
  void declare(Arguments&) override {}

  int execute() override {
    print(stdout, (package_folder() / "cmake").string() + "\n");
    return 0;
  }
};

const bool kCmakeDirAdded =
    add_command<CmakeDirCommand>({75, "cmake-dir", "Print where find_package(gradblame) should look",
                                  "  cmake -B build -Dgradblame_DIR=\"$(gradblame cmake-dir)\""});

}  // namespace
}  // namespace gradblame::cli
