// The lines of text in a box, and the room that they take. DOT, the layout and SVG all start from this.
#pragma once

#include <string>
#include <vector>

#include "analyzer/views/picture.h"

namespace gradblame {

struct Card {
  struct Line {
    const char* style;  // A class in picture.css.
    std::string text;   // Printable.
    double height;
  };
  static constexpr double kPadding = 7;

  std::vector<Line> lines{};
  double width = 0, height = 0;
};

Card card_of(const Box& box);
std::string shown_label(const std::string& raw);  // Of an arrow or a cluster: printable, and not too long.

}  // namespace gradblame
