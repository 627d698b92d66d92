// Paragraphs and source excerpts for a terminal. Whatever is passed in is made printable.
#pragma once

#include <string>
#include <string_view>

#include "analyzer/report/finding.h"
#include "viz/screen.h"

namespace gradblame {

namespace style {
inline constexpr const char *kBold = "1", *kFaint = "2", *kRed = "1;31", *kYellow = "1;33", *kBlue = "1;34",
                            *kGreen = "1;32", *kCyan = "1;36";
}

// A source line, printable, in three pieces around the expression that a frame points at.
struct MarkedLine {
  std::string before, marked, after;
};
MarkedLine marked_line(const Frame& frame, uint32_t number);

class Terminal {
 public:
  explicit Terminal(const Screen& screen) : screen_(screen) {}

  std::string take() { return std::move(text_); }
  void blank() { text_ += '\n'; }
  void line(std::string_view text, const char* style = nullptr);

  // Wrapped lines are indented by `hanging`.
  void paragraph(const std::string& lead, const char* lead_style, std::string_view body, size_t hanging,
                 const char* style = nullptr);

  void excerpt(const Frame& frame, const char* arrow, const char* style, char mark);
  void trail(const Trail& trail, const char* style);

 private:
  std::string paint(const std::string& text, const char* style) const;

  Screen screen_;
  std::string text_;
};

}  // namespace gradblame
