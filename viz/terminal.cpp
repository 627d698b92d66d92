#include "viz/terminal.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/lore/frames.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

constexpr size_t kLongestPiece = 160, kTitleWidth = 11;
constexpr uint32_t kLongestExcerpt = 4;

}  // namespace

MarkedLine marked_line(const Frame& frame, uint32_t number) {
  const std::string_view source = frame.source.at(number);
  const uint32_t last = std::max(frame.end_line, frame.line);
  size_t begin = 0, end = 0;
  if (number >= frame.line && number <= last) {
    end = source.find_last_not_of(" \t\r") + 1;
    begin = std::min(source.find_first_not_of(" \t"), end);
    const bool has_columns = frame.column != 0 && (last > frame.line || frame.end_column > frame.column);
    if (has_columns && number == frame.line && frame.column <= end) begin = frame.column - 1;
    if (has_columns && number == last && frame.end_column > begin + 1)
      end = std::min<size_t>(frame.end_column - 1, end);
  }
  const std::string_view after = source.substr(end, source.size() - end - (source.ends_with('\r') ? 1 : 0));
  return {clipped_in_middle(printable(source.substr(0, begin)), kLongestPiece),
          clipped(printable(source.substr(begin, end - begin)), kLongestPiece),
          clipped(printable(after), kLongestPiece)};
}

void Terminal::line(std::string_view text, const char* style) { text_ += paint(printable(text), style) + "\n"; }

void Terminal::paragraph(const std::string& lead, const char* lead_style, std::string_view body, size_t hanging,
                         const char* style) {
  const std::string shown = printable(lead);
  const std::vector<std::string> lines =
      wrapped(printable(body), screen_.width - hanging, std::max(display_width(shown), hanging) - hanging);
  for (const std::string& each : lines)
    text_ += (&each == lines.data() ? paint(shown, lead_style) : std::string(hanging, ' ')) + paint(each, style) + "\n";
}

void Terminal::excerpt(const Frame& frame, const char* arrow, const char* style, char mark) {
  const std::string place = frame.line == 0 ? frame.file : fmt::format("{}:{}", frame.file, frame.line);
  const std::string function =
      has_role(frame, FrameRole::TopLevel) || frame.function.empty() ? "" : " in " + frame.function;
  const std::string module = frame.module.empty() ? "" : fmt::format(" (module {})", frame.module);
  const uint32_t last = std::min(std::max(frame.end_line, frame.line), frame.line + kLongestExcerpt - 1);
  const std::string margin(std::max<size_t>(std::to_string(last).size(), 2), ' ');
  text_ += margin + paint(arrow, style::kBlue) + " " + printable(place + function + module) + "\n";
  if (frame.source_changed) line(margin + " = The file was saved after it was loaded, so its text is not shown.");
  if (!frame.source.contains(frame.line)) return;
  const std::string gutter = margin + paint(" |", style::kBlue);
  text_ += gutter + "\n";
  for (auto source = frame.source.find(frame.line); source != frame.source.end() && source->first <= last; ++source) {
    const MarkedLine pieces = marked_line(frame, source->first);
    text_ += paint(fmt::format("{:>{}} |", source->first, margin.size()), style::kBlue) + " " + pieces.before +
             pieces.marked + pieces.after + "\n";
    if (last != frame.line || pieces.marked.empty()) continue;
    text_ += gutter + std::string(display_width(pieces.before) + 1, ' ') +
             paint(std::string(display_width(pieces.marked), mark), style) + "\n";
  }
}

void Terminal::trail(const Trail& trail, const char* style) {
  const std::string title =
      trail.title.empty() ? "" : fmt::format("{:<{}} ", printable(trail.title) + ":", kTitleWidth - 1);
  text_ += paint("   = ", style::kBlue) + title;
  const size_t indent = 5 + display_width(title);
  for (size_t index = 0, width = indent; index < trail.stations.size(); ++index) {
    const std::string station = printable(trail.stations[index]);
    if (index > 0 && width + 5 + display_width(station) > screen_.width) {
      text_ += "\n" + std::string(indent - 1, ' ');
      width = indent;
    }
    if (index > 0) text_ += trail.cut_after == index - 1 ? paint(" -x- ", style) : " -> ";
    text_ += station;
    width += display_width(station) + (index > 0 ? 4 : 0);
  }
  blank();
}

std::string Terminal::paint(const std::string& text, const char* style) const {
  return screen_.colour && style != nullptr && !text.empty() ? fmt::format("\x1b[{}m{}\x1b[0m", style, text) : text;
}

}  // namespace gradblame
