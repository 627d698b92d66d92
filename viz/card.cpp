#include "viz/card.h"

#include <algorithm>
#include <sstream>

#include "viz/plain_text.h"

namespace gradblame {
namespace {

// No font is at hand, so widths are per letter: exact for monospace, and enough for the widest common sans-serif.
struct Style {
  const char* name;
  double letter, height;
};
constexpr Style kTag{"tag", 7.2, 16}, kTitle{"name", 7.9, 17}, kDetail{"detail", 6.3, 14}, kCode{"code", 7.3, 17},
    kStatus{"status", 7.1, 15};
constexpr size_t kLongestTitle = 44, kLongestCode = 60, kDetailWidth = 52, kMostDetailLines = 4;
constexpr double kRoundMargins = 36, kSquareMargins = 24;  // Left and right together.

std::string quoted_line(const Site& site) {
  const Frame* frame = site.location();
  if (frame == nullptr || !frame->source.contains(frame->line)) return {};
  const std::string& line = frame->source.at(frame->line);
  const size_t indent = std::min(line.find_first_not_of(" \t"), line.size());
  const bool hides_column =
      frame->column > indent + kLongestCode / 2 && frame->column <= line.size() && line.size() > indent + kLongestCode;
  return clipped(hides_column ? "…" + printable(line.substr(frame->column - 1)) : printable(line.substr(indent)),
                 kLongestCode);
}

std::vector<std::string> detail_lines(const Box& box) {
  std::string detail = box.detail;
  if (!box.tag.empty()) std::erase(detail, '`');  // A finding's sentences mark code so.
  std::vector<std::string> lines;
  std::istringstream stream(detail);
  for (std::string paragraph; std::getline(stream, paragraph);) {
    for (std::string& line : wrapped(printable(paragraph), kDetailWidth)) lines.push_back(std::move(line));
  }
  if (lines.size() > kMostDetailLines) {
    lines.resize(kMostDetailLines);
    lines.back() += " …";
  }
  return lines;
}

}  // namespace

Card card_of(const Box& box) {
  Card card{.height = 2 * Card::kPadding};
  const auto add = [&](const Style& style, const std::string& text) {
    if (text.empty()) return;
    card.width = std::max(card.width, static_cast<double>(display_width(text)) * style.letter);
    card.height += style.height;
    card.lines.push_back({style.name, text, style.height});
  };
  add(kTag, clipped_in_middle(printable(box.tag), kLongestCode));
  add(kTitle, clipped_in_middle(printable(box.title), kLongestTitle));
  for (const std::string& line : detail_lines(box)) add(kDetail, clipped_in_middle(line, kDetailWidth + 2));
  add(kCode, printable(box.expression));
  if (box.quotes_source && box.site) add(kCode, quoted_line(*box.site));
  add(kStatus, clipped(printable(box.status), kDetailWidth));
  card.width += box.is_round() ? kRoundMargins : kSquareMargins;
  return card;
}

std::string shown_label(const std::string& raw) {
  constexpr size_t kLongest = 60;
  return clipped_in_middle(printable(raw), kLongest);
}

}  // namespace gradblame
