// The subcommands and their arguments as plain values, for the shells' completion.
#pragma once

#include <string>
#include <vector>

namespace gradblame::cli {

struct ArgumentOutline {
  std::vector<std::string> names;  // With their dashes. A positional has none.
  std::string help, placeholder;
  std::vector<std::string> choices;
  bool takes_value = false, repeats = false;
};

struct CommandOutline {
  std::string name, summary;
  std::vector<ArgumentOutline> arguments;
  bool takes_command = false;
};

// Those that --help shows.
std::vector<CommandOutline> outline_commands();

}  // namespace gradblame::cli
