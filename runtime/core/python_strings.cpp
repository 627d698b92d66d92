#include "runtime/core/python_strings.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace gradblame::runtime {
namespace {

bool ends_with_prefix_for_fields(std::string_view code) {
  constexpr std::array<std::string_view, 6> kPrefixes = {"f", "fr", "rf", "t", "tr", "rt"};
  std::string word;
  for (; !code.empty() && std::isalnum(static_cast<unsigned char>(code.back())) != 0; code.remove_suffix(1))
    word += static_cast<char>(std::tolower(static_cast<unsigned char>(code.back())));
  return std::ranges::count(kPrefixes, word) > 0;
}

}  // namespace

size_t PythonString::open(std::string_view line, size_t at) {
  const size_t quotes = line.substr(at).starts_with(std::string(3, line[at])) ? 3 : 1;
  parts_.push_back({Part::Type::Text, std::string(quotes, line[at]), ends_with_prefix_for_fields(line.substr(0, at))});
  return at + quotes;
}

PythonString::End PythonString::read(std::string_view line, size_t at) {
  while (at < line.size()) {
    const size_t next = parts_.back().type == Part::Type::Text ? step_in_text(line, at) : step_in_field(line, at);
    if (!is_open()) return {at, next};
    at = next;
  }
  if (parts_.back().quote.size() == 1 && !line.ends_with('\\')) parts_.pop_back();  // It was never closed.
  return {line.size(), line.size()};
}

size_t PythonString::step_in_text(std::string_view line, size_t at) {
  const std::string_view rest = line.substr(at);
  const Part& text = parts_.back();
  if (rest.starts_with(text.quote)) {
    const size_t end = at + text.quote.size();
    parts_.pop_back();
    return end;
  }
  if (rest.starts_with("{{") || (rest[0] == '\\' && !rest.starts_with("\\{"))) return at + 2;
  if (rest[0] == '{' && text.has_fields) parts_.push_back({Part::Type::Field});
  return at + 1;
}

size_t PythonString::step_in_field(std::string_view line, size_t at) {
  const char sign = line[at];
  Part& field = parts_.back();
  if (sign == '}' && field.brackets == 0) {
    parts_.pop_back();
  } else if (field.type == Part::Type::Format) {
    if (sign == '{') parts_.push_back({Part::Type::Field});
  } else if (sign == '"' || sign == '\'') {
    return open(line, at);
  } else if (sign == '#') {
    return line.size();
  } else if (sign == ':' && field.brackets == 0) {
    field.type = Part::Type::Format;
  } else if (sign == '(' || sign == '[' || sign == '{') {
    ++field.brackets;
  } else if (sign == ')' || sign == ']' || sign == '}') {
    --field.brackets;
  }
  return at + 1;
}

}  // namespace gradblame::runtime
