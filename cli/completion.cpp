// The scripts are made from the subcommands' own declarations, so they cannot fall behind.
#include <fmt/format.h>

#include "cli/command.h"
#include "cli/outline.h"
#include "cli/output.h"

namespace gradblame::cli {
namespace {

constexpr std::string_view kBash = R"(_gradblame() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}} options= words=
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    options='--help --version' words='{}'
  elif [[ $previous == -- ]]; then
    COMPREPLY=($(compgen -c -- "$word"))
    return
  elif [[ " ${{COMP_WORDS[*]:0:COMP_CWORD}} " != *' -- '* ]]; then
    case "${{COMP_WORDS[1]}} $previous" in
{}    esac
  fi
  [[ $word == -* ]] && words=$options
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _gradblame gradblame
)";

constexpr std::string_view kZsh = R"(#compdef gradblame
_gradblame() {{
  if ((CURRENT == 2)); then
    local -a subcommands=(
{}    )
    [[ $PREFIX == -* ]] && compadd -- --help --version || _describe command subcommands
    return
  fi
  shift words
  ((CURRENT--))
  local dashes=${{words[(ie)--]}}
  if ((dashes < CURRENT)); then
    shift $dashes words
    ((CURRENT -= dashes))
    _normal
    return
  fi
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _gradblame ]]; then _gradblame "$@"; else compdef _gradblame gradblame; fi
)";

std::string bash_cases(const CommandOutline& command) {
  std::string cases;
  std::vector<std::string> options, words;
  for (const ArgumentOutline& argument : command.arguments) {
    if (argument.names.empty()) words = argument.choices;
    for (const std::string& name : argument.names) {
      options.push_back(name);
      if (argument.takes_value)
        cases += fmt::format("      '{} {}') words='{}' ;;\n", command.name, name, fmt::join(argument.choices, " "));
    }
  }
  return cases + fmt::format("      '{} '*) options='{}' words='{}' ;;\n", command.name, fmt::join(options, " "),
                             fmt::join(words, " "));
}

// For text between single quotes, inside one of zsh's specifications.
std::string zsh_text(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '\'') escaped += "'\\'";
    if (std::string_view("[]:\\").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::string zsh_value(const ArgumentOutline& argument) {
  if (!argument.takes_value) return "";
  if (!argument.choices.empty()) return fmt::format(":value:({})", fmt::join(argument.choices, " "));
  const std::string& kind = argument.placeholder;
  const char* action = kind == "DIR" ? "_files -/" : kind == "FILE" || argument.names.empty() ? "_files" : " ";
  return fmt::format(":{}:{}", zsh_text(kind), action);
}

std::string zsh_case(const CommandOutline& command) {
  std::string text = fmt::format("    {}) _arguments", command.name);
  for (const ArgumentOutline& argument : command.arguments) {
    const char* repeats = argument.repeats ? "*" : "";
    if (argument.names.empty()) text += fmt::format(" \\\n      '{}{}'", repeats, zsh_value(argument));
    for (const std::string& name : argument.names)
      text += fmt::format(" \\\n      '{}{}[{}]{}'", repeats, name, zsh_text(argument.help), zsh_value(argument));
  }
  return text + (command.takes_command ? " \\\n      '*::command:_normal' ;;\n" : " ;;\n");
}

std::string script(bool for_bash) {
  std::string names, cases;
  for (const CommandOutline& command : outline_commands()) {
    names += for_bash ? command.name + " " : fmt::format("      '{}:{}'\n", command.name, zsh_text(command.summary));
    cases += for_bash ? bash_cases(command) : zsh_case(command);
  }
  return for_bash ? fmt::format(kBash, names, cases) : fmt::format(kZsh, names, cases);
}

class CompletionCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.choice("shell", {"bash", "zsh"}, shell_, "Which shell's script to print");
    arguments.require("shell");
  }

  int execute() override {
    print(stdout, script(shell_ == "bash"));
    return 0;
  }

 private:
  std::string shell_;
};

const bool kCompletionAdded = add_command<CompletionCommand>(
    {90, "completion", "Print the script that completes gradblame's words in bash or zsh",
     "  source <(gradblame completion bash)    in ~/.bashrc\n"
     "  source <(gradblame completion zsh)     in ~/.zshrc, after compinit"});

}  // namespace
}  // namespace gradblame::cli
