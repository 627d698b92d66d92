#include "viz/svg.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "viz/card.h"
#include "viz/embedded.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

using Point = Layout::Point;

constexpr double kMargin = 16, kNarrowest = 560, kTitleLetter = 9.2, kSubtitleLetter = 6.6, kLineHeight = 20;
constexpr std::array kShapes = {"ops", "module", "repeat", "parameter", "loss"};
constexpr std::array kTones = {"plain", "live", "quiet", "harmed", "witness", "cause"};
constexpr std::array kArrows = {"plain", "live", "dead", "cut", "story"};
constexpr std::array kMeanings = {"", "values flow down, and gradient flows back up", "values flow, but no gradient",
                                  "the cut", "one leads to the other"};

std::string text_at(Point at, const char* style, const std::string& shown) {
  return fmt::format(R"(<text class="{}" x="{:.0f}" y="{:.0f}">{}</text>)", style, at.x, at.y, markup_escaped(shown));
}

std::string label_at(Point at, const std::string& raw) { return text_at(at, "label", shown_label(raw)); }

std::string rectangle(const Layout::Area& area, double radius, double shift = 0) {
  return fmt::format(R"(<rect x="{:.0f}" y="{:.0f}" width="{:.0f}" height="{:.0f}" rx="{:.0f}"/>)",
                     area.corner.x + shift, area.corner.y + shift, area.width, area.height, radius);
}

Point middle_of(const std::vector<Point>& points) {
  const size_t pieces = points.size() / 3;
  if (pieces % 2 == 0) return points[pieces / 2 * 3];
  const Point* piece = &points[pieces / 2 * 3];
  return {(piece[0].x + 3 * piece[1].x + 3 * piece[2].x + piece[3].x) / 8,
          (piece[0].y + 3 * piece[1].y + 3 * piece[2].y + piece[3].y) / 8};
}

std::string draw(const Arrow& arrow, const Layout::Curve& curve) {
  if (curve.points.empty()) return {};
  std::string path;
  for (size_t index = 0; index < curve.points.size(); ++index) {
    path += fmt::format("{}{:.1f},{:.1f}",
                        index == 0   ? "M"
                        : index == 1 ? "C"
                                     : " ",
                        curve.points[index].x, curve.points[index].y);
  }
  const Point end = curve.points.back(), side{(curve.tip.y - end.y) / 2, (end.x - curve.tip.x) / 2};
  std::string svg =
      fmt::format(R"(<g class="arrow {}"><path d="{}"/><polygon points="{:.1f},{:.1f} {:.1f},{:.1f} {:.1f},{:.1f}"/>)",
                  kArrows.at(static_cast<size_t>(arrow.type)), path, curve.tip.x, curve.tip.y, end.x + side.x,
                  end.y + side.y, end.x - side.x, end.y - side.y);
  if (arrow.type == Arrow::Type::Cut) {
    const Point at = middle_of(curve.points);
    svg += fmt::format(R"(<circle cx="{0:.0f}" cy="{1:.0f}" r="9"/>)"
                       R"(<path class="cross" d="M{0:.0f},{1:.0f}m-4,-4l8,8m0,-8l-8,8"/>)",
                       at.x, at.y);
  }
  if (!arrow.label.empty()) svg += label_at({curve.label.x + 8, curve.label.y + 4}, arrow.label);
  return svg + "</g>\n";
}

std::string draw(const Box& box, const Layout::Area& area, size_t number) {
  const double radius = box.is_round() ? std::min(area.height / 2, 22.0) : box.shape == Box::Shape::Ops ? 2 : 7;
  std::string svg = fmt::format(R"(<g class="box {} {}" data-box="{}">)", kShapes.at(static_cast<size_t>(box.shape)),
                                kTones.at(static_cast<size_t>(box.tone)), number);
  if (box.shape == Box::Shape::Repeat) svg += rectangle(area, radius, 6) + rectangle(area, radius, 3);
  svg += rectangle(area, radius);
  Point at{area.corner.x + area.width / 2, area.corner.y + Card::kPadding - 4};
  for (const Card::Line& line : card_of(box).lines) {
    at.y += line.height;
    svg += text_at(at, line.style, line.text);
  }
  return svg + "</g>\n";
}

std::string draw(const Picture& picture, const Layout& layout) {
  std::string svg, labels;
  for (size_t index = 0; index < picture.clusters.size(); ++index) {
    const Layout::Area& area = layout.clusters[index];
    if (area.width <= 0) continue;
    svg += R"(<g class="cluster">)" + rectangle(area, 10) + "</g>\n";
    labels += label_at({area.corner.x + 9, area.corner.y + 16}, picture.clusters[index].title);
  }
  for (size_t index = 0; index < picture.arrows.size(); ++index)
    svg += draw(picture.arrows[index], layout.arrows[index]);
  svg += R"(<g class="cluster">)" + labels + "</g>\n";
  for (size_t index = 0; index < picture.boxes.size(); ++index)
    svg += draw(picture.boxes[index], layout.boxes[index], index);
  return svg;
}

std::set<Arrow::Type> explained_arrows(const Picture& picture) {
  std::set<Arrow::Type> types;
  for (const Arrow& arrow : picture.arrows) types.insert(arrow.type);
  types.erase(Arrow::Type::Plain);
  return types;
}

std::string sample(Arrow::Type type, Point at) {
  return draw(Arrow{.type = type},
              {.points = {at, at, {at.x + 36, at.y}, {at.x + 36, at.y}}, .tip = {at.x + 43, at.y}});
}

}  // namespace

std::string svg_element(const Picture& picture, const Layout& layout) {
  return fmt::format(R"(<svg class="picture" viewBox="{0} {0} {1:.0f} {2:.0f}">{3}</svg>)", -kMargin,
                     layout.width + 2 * kMargin, layout.height + 2 * kMargin, draw(picture, layout));
}

std::string svg_document(const Picture& picture, const Layout& layout) {
  const double width = std::max(layout.width, kNarrowest);
  std::string body;
  double y = kMargin - 4;
  for (const std::string& line : wrapped(printable(picture.title), static_cast<size_t>(width / kTitleLetter)))
    body += text_at({kMargin, y += kLineHeight}, "heading", line);
  for (const std::string& line : wrapped(printable(picture.subtitle), static_cast<size_t>(width / kSubtitleLetter)))
    body += text_at({kMargin, y += kLineHeight - 3}, "caption", line);
  body += fmt::format("<g transform=\"translate({:.0f} {:.0f})\">\n{}</g>\n", kMargin + (width - layout.width) / 2,
                      y + kLineHeight, draw(picture, layout));
  y += layout.height + 1.5 * kLineHeight;
  for (const Arrow::Type type : explained_arrows(picture)) {
    y += kLineHeight;
    body += sample(type, {kMargin, y - 4});
    body += text_at({kMargin + 54, y}, "caption", kMeanings.at(static_cast<size_t>(type)));
  }
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" class="picture" role="img" width="{0:.0f}" height="{1:.0f}" )"
      R"(viewBox="0 0 {0:.0f} {1:.0f}"><title>{2}</title><style>{3}</style>)"
      R"(<rect class="paper" width="100%" height="100%" rx="8"/>{4}</svg>)"
      "\n",
      width + 2 * kMargin, y + kMargin, markup_escaped(printable(picture.title)),
      embedded_files().at("viz/page/picture.css"), body);
}

std::string legend_markup(const Picture& picture) {
  std::string markup;
  for (const Arrow::Type type : explained_arrows(picture)) {
    markup += fmt::format(R"(<li><svg class="picture" width="46" height="20" aria-hidden="true">{}</svg>{}</li>)",
                          sample(type, {1, 10}), kMeanings.at(static_cast<size_t>(type)));
  }
  return markup;
}

}  // namespace gradblame
