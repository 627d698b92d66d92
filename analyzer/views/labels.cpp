#include "analyzer/views/labels.h"

#include "analyzer/text/wording.h"

namespace gradblame {

std::string short_place(const Frame* frame) {
  if (frame == nullptr) return {};
  if (frame->line == 0) return frame->function;
  return std::string(file_name_of(frame->file)) + ":" + std::to_string(frame->line);
}

std::string tag_with_place(std::string_view role, const Site& site) {
  return std::string(role) + (site.location() != nullptr ? " · " + short_place(site.location()) : "");
}

const char* function_of_backward(const Backward& backward) {
  return backward.accumulates() ? "backward" : "autograd.grad";
}

std::string expression_at(const Site& site) {
  constexpr uint32_t kLongest = 48;
  const Frame* frame = site.location();
  if (frame == nullptr || frame->column == 0 || frame->end_line != frame->line || !frame->source.contains(frame->line))
    return {};
  const std::string& line = frame->source.at(frame->line);
  const uint32_t length = frame->end_column - frame->column;
  return frame->column <= line.size() && length <= kLongest ? line.substr(frame->column - 1, length) : "";
}

std::vector<std::string> parameter_names(const Process& process) {
  std::vector<std::string> names;
  for (const Parameter& each : process.parameters) {
    if (!each.is_buffer) names.push_back(each.name);
  }
  return names;
}

}  // namespace gradblame
