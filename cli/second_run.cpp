#include "cli/second_run.h"

#include <algorithm>
#include <cctype>

namespace gradblame::cli {
namespace {

std::string for_shell(const std::string& word) {
  const auto is_plain = [](unsigned char each) {
    return std::isalnum(each) != 0 ||
           std::string_view("_-+=.,:/@%").find(static_cast<char>(each)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char each : word) quoted += each == '\'' ? std::string(R"('\'')") : std::string(1, each);
  return quoted + "'";
}

// As after `env`, or a whole command for `sh -c`.
bool may_hold_secret(const std::string& word) {
  return word.find(' ') != std::string::npos || (!word.starts_with('-') && word.find('=') != std::string::npos);
}

}  // namespace

std::string second_run(std::string_view option, const std::vector<std::string>& command, bool shows_arguments) {
  auto end = command.end();
  if (!shows_arguments) {
    const auto script = std::ranges::find_if(command, [](const std::string& word) { return word.ends_with(".py"); });
    end = std::find_if(command.begin(), (script != command.end() ? script : command.begin()) + 1, may_hold_secret);
  }
  std::string text = "gradblame run " + std::string(option) + " --";
  std::for_each(command.begin(), end, [&](const std::string& word) { text += " " + for_shell(word); });
  return end == command.end() ? text : text + " (and its arguments)";
}

}  // namespace gradblame::cli
