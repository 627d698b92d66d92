// The formats that hold one picture: DOT and SVG.
#include <fmt/core.h>

#include "viz/formats.h"
#include "viz/svg.h"
#include "viz/within_time.h"

namespace gradblame {
namespace {

constexpr size_t kMostBoxesLaidOut = 6000;
constexpr std::chrono::seconds kLayoutTime{60};

Picture chosen_picture(const Job& job, const Report& report, const RenderOptions& options) {
  if (graphviz_version().empty())
    throw std::runtime_error("this gradblame was built without Graphviz: install libgraphviz-dev and build it again");
  return picture_of(job, report, options.picture);
}

std::string render_dot(const Job& job, const Report& report, const RenderOptions& options) {
  return dot_of(chosen_picture(job, report, options));
}

std::string render_svg(const Job& job, const Report& report, const RenderOptions& options) {
  const Picture picture = chosen_picture(job, report, options);
  const auto refusal = [&](const std::string& reason) {
    return std::runtime_error(
        fmt::format("this graph has {} nodes, {}. Write it with --format dot, or draw a part with --unfold MODULE in "
                    "place of --graph full",
                    picture.boxes.size(), reason));
  };
  if (picture.boxes.size() > kMostBoxesLaidOut) throw refusal("too many to lay out");
  std::string svg =
      within_time(1, kLayoutTime, [&](size_t) { return svg_document(picture, lay_out(picture).value()); })[0];
  if (svg.empty()) throw refusal(fmt::format("and Graphviz gave no layout within {} s", kLayoutTime.count()));
  return svg;
}

const bool kGraphFormatsAdded = add_format("dot", render_dot) && add_format("svg", render_svg);

}  // namespace
}  // namespace gradblame
