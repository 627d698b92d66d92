#include <exception>
#include <new>

#include "cli/command.h"
#include "cli/output.h"

int main(int argc, char** argv) {
  try {
    return gradblame::cli::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    gradblame::cli::say("there is not enough memory to read this trace");
    return gradblame::cli::kCouldNotJudge;
  } catch (const std::exception& error) {
    gradblame::cli::say(error.what());
    return gradblame::cli::kCouldNotJudge;
  }
}
