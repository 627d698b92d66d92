#include "viz/formats.h"

#include <map>

namespace gradblame {
namespace {

std::map<std::string, Renderer>& renderers() {
  static std::map<std::string, Renderer> all;
  return all;
}

}  // namespace

bool add_format(const std::string& name, Renderer renderer) { return renderers().emplace(name, renderer).second; }

std::vector<std::string> format_names() {
  std::vector<std::string> names;
  for (const auto& [name, renderer] : renderers()) names.push_back(name);
  return names;
}

std::string render(const std::string& format, const Job& job, const Report& report, const RenderOptions& options) {
  return renderers().at(format)(job, report, options);
}

}  // namespace gradblame
