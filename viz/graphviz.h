// Everything that is asked of Graphviz: a picture as DOT, and where its parts go.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzer/views/picture.h"

namespace gradblame {

// In points, from the top left.
struct Layout {
  struct Point {
    double x = 0, y = 0;
  };
  struct Area {
    Point corner{};
    double width = 0, height = 0;
  };
  struct Curve {
    std::vector<Point> points{};  // A start, then three for each cubic piece.
    Point tip{}, label{};
  };

  double width = 0, height = 0;
  std::vector<Area> boxes{}, clusters{};
  std::vector<Curve> arrows{};
};

std::string dot_of(const Picture& picture);

// Graphviz can take hours, and aborts on some graphs: call this through within_time().
std::optional<Layout> lay_out(const Picture& picture);

// Empty in a build without Graphviz, where the others give nothing.
std::string graphviz_version();

}  // namespace gradblame
