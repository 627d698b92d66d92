#include "cli/command.h"

#include <CLI/CLI.hpp>

namespace gradblame::cli {
namespace {

std::vector<CommandInfo>& commands() {
  static std::vector<CommandInfo> all;
  return all;
}

// The user's command is kept from CLI11, which would split a word such as "[1,2]".
std::vector<std::string>& after_dashes() {
  static std::vector<std::string> words;
  return words;
}

}  // namespace

void Arguments::flag(const std::string& names, bool& target, const std::string& help) {
  app_.add_flag(names, target, help);
}

void Arguments::text(const std::string& names, const std::string& placeholder, std::string& target,
                     const std::string& help) {
  app_.add_option(names, target, help)->type_name(placeholder);
}

void Arguments::texts(const std::string& names, const std::string& placeholder, std::vector<std::string>& target,
                      const std::string& help) {
  app_.add_option(names, target, help)->type_name(placeholder);
}

void Arguments::choice(const std::string& names, const std::vector<std::string>& choices, std::string& target,
                       const std::string& help) {
  app_.add_option(names, target, help)->check(CLI::IsMember(choices))->type_name("");
}

void Arguments::count(const std::string& names, const std::string& placeholder, int& target, const std::string& help) {
  app_.add_option(names, target, help)->check(CLI::Range(0, INT32_MAX).description(""))->type_name(placeholder);
}

void Arguments::size(const std::string& names, uint64_t& target, const std::string& help) {
  app_.add_option(names, target, help)->transform(CLI::AsSizeValue(false).description(""))->type_name("SIZE");
}

void Arguments::require(const std::string& name) { app_.get_option(name)->required(); }

void Arguments::command_line(std::vector<std::string>& target, const std::string& help) {
  app_.prefix_command();
  app_.footer(help + "\n\n" + app_.get_footer());
  app_.parse_complete_callback([&app = app_, &target] {
    const std::vector<std::string> before_dashes = app.remaining();
    if (!before_dashes.empty() && before_dashes[0].starts_with('-')) throw CLI::ExtrasError({before_dashes[0]});
    target = before_dashes;
    if (!after_dashes().empty() && !target.empty()) target.emplace_back("--");
    target.insert(target.end(), after_dashes().begin(), after_dashes().end());
  });
}

bool add_command(CommandInfo info) {
  commands().push_back(std::move(info));
  return true;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Names the line that broke a PyTorch run's gradients.", "gradblame");
  app.set_version_flag("--version", "gradblame " GRADBLAME_VERSION);
  app.require_subcommand(1);
  std::sort(commands().begin(), commands().end(),
            [](const auto& left, const auto& right) { return left.position < right.position; });
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> declared;
  for (const CommandInfo& info : commands()) {
    CLI::App* parser = app.add_subcommand(info.name, info.summary);
    if (info.position < 0) parser->group("");
    if (!info.examples.empty()) parser->footer("Examples:\n" + info.examples);
    Arguments arguments(*parser);
    declared.emplace_back(parser, info.create()).second->declare(arguments);
  }
  app.footer("Start with:\n  gradblame run -- torchrun --nproc-per-node 2 train.py");
  const bool takes_command = argc > 1 && std::any_of(declared.begin(), declared.end(), [&](const auto& each) {
                               return each.first->get_name() == argv[1] && each.first->get_prefix_command();
                             });
  char** dashes = takes_command ? std::find(argv, argv + argc, std::string_view("--")) : argv + argc;
  if (dashes != argv + argc) after_dashes().assign(dashes + 1, argv + argc);
  try {
    if (argc == 1) throw CLI::CallForHelp();
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kCouldNotJudge;
  }
  return std::find_if(declared.begin(), declared.end(), [](const auto& each) { return each.first->parsed(); })
      ->second->execute();
}

}  // namespace gradblame::cli
