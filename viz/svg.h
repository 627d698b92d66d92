// Draws a picture that Graphviz has laid out. viz/page/picture.css has its colours.
#pragma once

#include <string>

#include "viz/graphviz.h"

namespace gradblame {

// For the page, which brings the title, the legend and the style. Box N has data-box="N".
std::string svg_element(const Picture& picture, const Layout& layout);

// A file that stands alone.
std::string svg_document(const Picture& picture, const Layout& layout);

// One small <svg> for each kind of arrow in the picture, each followed by its meaning.
std::string legend_markup(const Picture& picture);

}  // namespace gradblame
