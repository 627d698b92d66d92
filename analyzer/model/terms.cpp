#include "analyzer/model/terms.h"

#include <fmt/args.h>
#include <fmt/core.h>

#include <array>

namespace gradblame {
namespace {

struct Term {
  const char *name, *python, *cpp;
};

constexpr auto kTerms = std::to_array<Term>({
    {"ddp", "DDP", "the reducer"},
    {"Ddp", "DDP", "The reducer"},
    {"wrapper", "wrapper", "reducer"},
    {"wrapping", "the model is wrapped", "the reducer is built"},
    {"forward", "forward", "prepare_for_backward"},
    {"arm", "run a forward through the wrapper", "call prepare_for_backward"},
    {"on", "=True", " = true"},
    {"off", "=False", " = false"},
    {"thaw", "requires_grad_(True)", "requires_grad_(true)"},
    {"freeze", "requires_grad_(False)", "requires_grad_(false)"},
    {"static_graph", "static_graph=True", "set_static_graph()"},
    {"data", ".data", ".data()"},
    {"torch", "torch.", "torch::"},
    {"member", ".", "::"},
    {"None", "None", "an undefined tensor"},
    {"no_grad", "torch.no_grad()", "a torch::NoGradGuard"},
    {"copy_into_old", "with torch.no_grad(): old.copy_(new)", "{ torch::NoGradGuard guard; old.copy_(values); }"},
});

}  // namespace

std::string say(const Process& process, std::string_view pattern, const std::vector<std::string>& values) {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const std::string& value : values) arguments.push_back(value);
  for (const Term& term : kTerms)
    arguments.push_back(fmt::arg(term.name, python_or_cpp(process, term.python, term.cpp)));
  return fmt::vformat(pattern, arguments);
}

}  // namespace gradblame
