#include <exception>

#include "cli/command.h"
#include "cli/output.h"

int main(int argc, char** argv) {
  try {
    return gradblame::cli::dispatch(argc, argv);
  } catch (const std::exception& error) {
    gradblame::cli::say(error.what());
    return gradblame::cli::kCouldNotJudge;
  }
}
