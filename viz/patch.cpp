#include "viz/patch.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string ending_of_line(const std::string& line) { return line.substr(without_ending(line).size()); }

// As git writes a name that would not be read back.
std::string quoted_for_git(const std::string& path) {
  std::string escaped;
  for (const char letter : path) {
    const bool is_special = static_cast<unsigned char>(letter) < ' ' || letter == '"' || letter == '\\';
    escaped += is_special ? fmt::format("\\{:03o}", letter) : std::string(1, letter);
  }
  return escaped == path ? path : '"' + escaped + '"';
}

void add_lines(std::string& diff, char mark, const std::vector<std::string>& lines, size_t first, size_t end) {
  for (size_t index = first; index < end; ++index)
    diff += mark + lines[index] + (lines[index].ends_with('\n') ? "" : "\n\\ No newline at end of file\n");
}

}  // namespace

std::string heading_of(const Edit& edit) {
  const std::string risk = edit.doubt.empty() ? "" : fmt::format("This edit is not proved safe: {}. ", edit.doubt);
  if (!edit.obstacle.empty()) return fmt::format("{}Change {} by hand, since {}", risk, edit.file, edit.obstacle);
  return fmt::format("{}`gradblame fix --apply{}` changes {}", risk, risk.empty() ? "" : " --unsafe", edit.file);
}

std::vector<std::string> lines_of(const Edit& edit) {
  std::vector<std::string> lines;
  const size_t width = std::to_string(edit.changes.back().line).size();
  for (const LineChange& change : edit.changes) {
    if (change.before) lines.push_back(fmt::format("{:>{}} - {}", change.line, width, *change.before));
    if (change.after) lines.push_back(fmt::format("{:>{}} + {}", change.line, width, *change.after));
  }
  return lines;
}

std::optional<std::string> edited(const std::string& text, const std::vector<LineChange>& changes) {
  const std::string mark(text.starts_with(kByteOrderMark) ? kByteOrderMark : "");
  const std::vector<std::string> lines = split_lines(std::string_view(text).substr(mark.size()), "\r\n");
  const std::string usual_ending = lines.size() > 1 ? ending_of_line(lines[0]) : "\n";
  std::vector<std::string> result;
  size_t next = 0;
  for (const LineChange& change : changes) {
    if (change.line == 0 || change.line - (change.before ? 0 : 1) > lines.size()) return std::nullopt;
    for (; next + 1 < change.line; ++next) result.push_back(lines[next]);
    if (!result.empty() && ending_of_line(result.back()).empty()) result.back() += usual_ending;
    if (change.before && without_ending(lines[next]) != *change.before) return std::nullopt;
    const std::string ending = change.before ? ending_of_line(lines[next++]) : usual_ending;
    if (change.after) result.push_back(*change.after + ending);
  }
  result.insert(result.end(), lines.begin() + static_cast<std::ptrdiff_t>(next), lines.end());
  return mark + join(result, "");
}

// The changes of one edit lie close together, so they make one hunk.
std::string unified_diff(const std::string& path, const std::string& old_text, const std::string& new_text) {
  constexpr size_t kContext = 3;
  const std::vector<std::string> before = split_lines(old_text, "\n"), after = split_lines(new_text, "\n");
  const auto head = static_cast<size_t>(std::ranges::mismatch(before, after).in1 - before.begin());
  size_t tail = 0;
  while (head + tail < std::min(before.size(), after.size()) &&
         before[before.size() - tail - 1] == after[after.size() - tail - 1])
    ++tail;
  const size_t first = head - std::min(head, kContext), left_out = tail - std::min(tail, kContext);
  // Without git's own first line, `git apply` guesses how much of the path to strip.
  std::string diff =
      fmt::format("diff --git {0} {1}\n--- {0}{2}\n+++ {1}{2}\n@@ -{3},{4} +{3},{5} @@\n", quoted_for_git("a/" + path),
                  quoted_for_git("b/" + path), contains(path, " ") ? "\t" : "", first + 1,
                  before.size() - left_out - first, after.size() - left_out - first);
  add_lines(diff, ' ', before, first, head);
  add_lines(diff, '-', before, head, before.size() - tail);
  add_lines(diff, '+', after, head, after.size() - tail);
  add_lines(diff, ' ', before, before.size() - tail, before.size() - left_out);
  return diff;
}

}  // namespace gradblame
