#include "resolver/excerpts.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/syntax/masking.h"
#include "analyzer/text/wording.h"
#include "resolver/names.h"
#include "trace/format.h"
#include "trace/source_file.h"

namespace gradblame::resolver {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kLongestLambda = 400;

// Each line keeps its end, so that an empty one is not taken for a missing one.
std::vector<std::string> read_lines(const fs::path& path) {
  std::vector<std::string> lines = split_lines(syntax::masked_cpp(trace::read_source_file(path).text), "\n");
  for (std::string& line : lines) line.replace(line.find_last_not_of(" \t\r\n") + 1, std::string::npos, "\n");
  return lines;
}

// GCC does not say where a lambda begins: at the nearest less indented line that opens no condition or loop. All of its
// lines must get the same answer, which is how they are known to be one function.
uint32_t lambda_start(const std::vector<std::string>& text, uint32_t line) {
  const auto indent_of = [&](uint32_t number) { return text[number - 1].find_first_not_of(" \t\n"); };
  size_t indent = indent_of(line);
  if (indent != std::string::npos && text[line - 1][indent] == '}') ++indent;
  for (uint32_t above = line - 1; above > 0 && line - above < kLongestLambda; --above) {
    if (indent_of(above) >= indent) continue;
    const std::string_view head = std::string_view(text[above - 1]).substr(indent_of(above));
    if (!is_name_part(head[0]) && head[0] != '[') continue;
    indent = indent_of(above);
    const std::string_view word(head.begin(), std::find_if_not(head.begin(), head.end(), is_name_part));
    const auto keywords = {"if", "else", "for", "while", "do", "switch", "case", "default", "try", "catch"};
    const bool opens_block = head.find('{') != std::string_view::npos || head.find('[') != std::string_view::npos;
    if (opens_block && std::find(keywords.begin(), keywords.end(), word) == keywords.end()) return above;
  }
  return line;
}

}  // namespace

void mark_call(Place& place, std::string_view line) {
  if (place.column == 0 || place.column > line.size()) return;
  // GCC points at the opening bracket, and Clang at the name.
  size_t first = place.column - 1, end = first;
  while (end < line.size() && (is_name_part(line[end]) || line[end] == ':')) ++end;
  if (line[first] == '(') {
    if (first > 0 && line[first - 1] == '>') first = std::min(line.rfind('<', first), first);
    while (first > 0 && is_name_part(line[first - 1])) --first;
  }
  if (end == line.size() || line[end] != '(') return;
  for (int depth = 0; end < line.size(); ++end) {
    depth += line[end] == '(' ? 1 : line[end] == ')' ? -1 : 0;
    if (depth > 0) continue;
    place.column = first + 1;
    place.end_column = end + 2;
    return;
  }
}

void Excerpts::add(Place& place, const fs::path& binary, Lines& lines) {
  if (place.origin == Origin::Torch || place.line == 0) return;
  const auto [known, is_new] = files_.try_emplace(place.file);
  if (is_new) known->second = read_lines(place.file);
  const std::vector<std::string>& text = known->second;
  std::error_code error;
  if (text.empty()) {
    lines.problems[place.file] = fmt::format("{} could not be read, so its text is not shown.", place.file);
    return;
  }
  if (fs::last_write_time(place.file, error) > fs::last_write_time(binary, error) || place.line > text.size()) {
    lines.problems[place.file] =
        fmt::format("{} was changed after {} was built, so its text is not shown: build and run the program again.",
                    place.file, binary.filename().string());
    return;
  }
  if (place.function_line == 0 || place.function_line > place.line)
    place.function_line = lambda_start(text, place.line);
  mark_call(place, text[place.line - 1]);
  const auto last = std::min<uint32_t>(place.line + trace::kLinesAfterFrame, text.size());
  for (uint32_t line = place.function_line; line <= last; ++line) {
    lines.source[{place.file, line}] = text[line - 1];
    if (line >= place.line && text[line - 1].starts_with('}')) break;
  }
}

}  // namespace gradblame::resolver
