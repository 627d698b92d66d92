#include "viz/graphviz.h"

#ifdef GRADBLAME_HAS_GRAPHVIZ

#include <fmt/core.h>
#include <gvc.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "viz/card.h"
#include "viz/plain_text.h"

extern "C" gvplugin_library_t gvplugin_dot_layout_LTX_library;

namespace gradblame {
namespace {

constexpr double kPointsPerInch = 72;
constexpr size_t kTitleWidth = 90, kBoxesWorthPolishing = 150;
constexpr const char *kRed = "#c62828", *kBlue = "#1d63c9", *kGrey = "#7b8494", *kAmber = "#9a6200";

// Older versions of cgraph take every string as char*, though they change none.
char* text(const std::string& value) { return const_cast<char*>(value.c_str()); }

void set(void* object, const std::string& name, const std::string& value) {
  agsafeset(object, text(name), text(value), text(""));
}

// In a label, Graphviz gives a meaning to backslashes and to entities.
std::string label_text(const std::string& shown) {
  std::string label;
  for (const char letter : shown) label += letter == '\\' ? "\\\\" : letter == '&' ? "&amp;" : std::string(1, letter);
  return label;
}

GVC_t* context() {
  static const std::array<lt_symlist_t, 2> built_ins = {
      {{"gvplugin_dot_layout_LTX_library", &gvplugin_dot_layout_LTX_library}, {nullptr, nullptr}}};
  static GVC_t* const shared = gvContextPlugins(built_ins.data(), 0);
  return shared;
}

// A picture as cgraph holds it: dressed for other tools to draw, or with only the sizes that a layout needs.
class Graph {
 public:
  Graph(const Picture& picture, bool dressed)
      : root(agopen(text("gradblame"), Agdirected, nullptr)), dressed_(dressed) {
    for (const int kind : {AGRAPH, AGNODE, AGEDGE}) {
      agattr(root, kind, text("fontname"), text("Courier"));
      agattr(root, kind, text("fontsize"), text("12"));
    }
    set(root, "nodesep", "0.3");
    set(root, "ranksep", "0.36");
    if (picture.boxes.size() > kBoxesWorthPolishing) {
      for (const char* effort : {"nslimit", "nslimit1"}) set(root, effort, "2");
      set(root, "mclimit", "0.2");
    }
    if (dressed) add_title(picture);
    for (const Cluster& cluster : picture.clusters) add(cluster);
    for (const Box& box : picture.boxes) add(box);
    for (const Arrow& arrow : picture.arrows) add(arrow);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { agclose(root); }

  Agraph_t* root;
  std::vector<Agraph_t*> clusters;
  std::vector<Agnode_t*> nodes;
  std::vector<Agedge_t*> edges;

 private:
  Agraph_t* inside(size_t cluster) const { return cluster == kNoCluster ? root : clusters[cluster]; }

  // Graphviz would measure bytes, so a layout gets as many plain letters as the text has columns.
  std::string label(const std::string& raw) const {
    const std::string shown = shown_label(raw);
    return dressed_ ? label_text(shown) : std::string(display_width(shown), 'x');
  }

  void add_title(const Picture& picture) {
    std::string title;
    for (const std::string& part : {picture.title, picture.subtitle}) {
      for (const std::string& line : wrapped(printable(part), kTitleWidth)) title += label_text(line) + "\\l";
    }
    set(root, "label", title);
    set(root, "labelloc", "t");
    set(root, "labeljust", "l");
    set(root, "linelength", "0");
  }

  void add(const Cluster& cluster) {
    Agraph_t* graph = agsubg(inside(cluster.parent), text(fmt::format("cluster_{}", clusters.size())), 1);
    clusters.push_back(graph);
    set(graph, "label", label(cluster.title));
    set(graph, "labeljust", "l");
    set(graph, "margin", "10");
    set(graph, "style", "rounded");
    set(graph, "color", kGrey);
  }

  void add(const Box& box) {
    Agnode_t* node = agnode(inside(box.cluster), text(fmt::format("n{}", nodes.size())), 1);
    nodes.push_back(node);
    const Card card = card_of(box);
    if (dressed_) return dress(node, box, card);
    set(node, "shape", "box");
    set(node, "label", "");
    set(node, "fixedsize", "true");
    set(node, "width", fmt::format("{:.3f}", card.width / kPointsPerInch));
    set(node, "height", fmt::format("{:.3f}", card.height / kPointsPerInch));
  }

  static void dress(Agnode_t* node, const Box& box, const Card& card) {
    struct Look {
      const char *line, *fill, *dashes, *pen;
    };
    constexpr std::array<Look, 6> kByTone = {{{kGrey, "white", "solid", "1"},
                                              {kBlue, "#eef4fe", "solid", "1"},
                                              {kGrey, "#f4f5f7", "dashed", "1"},
                                              {kRed, "white", "dashed", "2"},
                                              {kAmber, "#fff6e0", "solid", "2"},
                                              {kRed, "#fdecec", "solid", "3"}}};
    constexpr std::array kByShape = {"box", "box", "box3d", "ellipse", "octagon"};
    std::string lines;
    for (const Card::Line& line : card.lines) lines += (lines.empty() ? "" : "\\n") + label_text(line.text);
    const Look& look = kByTone.at(static_cast<size_t>(box.tone));
    set(node, "label", lines);
    set(node, "shape", kByShape.at(static_cast<size_t>(box.shape)));
    set(node, "style", fmt::format("filled,{}{}", look.dashes, box.shape == Box::Shape::Module ? ",rounded" : ""));
    set(node, "color", look.line);
    set(node, "fillcolor", look.fill);
    set(node, "penwidth", look.pen);
  }

  void add(const Arrow& arrow) {
    constexpr std::array<std::pair<const char*, const char*>, 5> kByType = {
        {{kGrey, "solid"}, {kBlue, "solid"}, {kGrey, "dashed"}, {kRed, "bold,dashed"}, {kRed, "dotted"}}};
    Agedge_t* edge = agedge(root, nodes[arrow.from], nodes[arrow.to], nullptr, 1);
    edges.push_back(edge);
    const bool is_cut = arrow.type == Arrow::Type::Cut;
    if (!arrow.label.empty()) set(edge, "label", label("  " + arrow.label));
    set(edge, "arrowsize", "0.7");
    if (is_cut) set(edge, "weight", "4");
    if (is_cut && arrow.label.empty()) set(edge, "label", " ");  // Makes room for the cross.
    if (!dressed_) return;
    const auto [colour, style] = kByType.at(static_cast<size_t>(arrow.type));
    set(edge, "color", colour);
    set(edge, "fontcolor", colour);
    set(edge, "style", style);
    if (is_cut) set(edge, "arrowhead", "tee");
  }

  bool dressed_;
};

Layout read_layout(const Graph& graph) {
  const boxf whole = GD_bb(graph.root);
  const auto point = [&](pointf at) { return Layout::Point{at.x - whole.LL.x, whole.UR.y - at.y}; };
  Layout layout{.width = whole.UR.x - whole.LL.x, .height = whole.UR.y - whole.LL.y};
  for (Agraph_t* cluster : graph.clusters) {
    const boxf area = AGDATA(cluster) != nullptr ? GD_bb(cluster) : boxf{};
    layout.clusters.push_back({point({area.LL.x, area.UR.y}), area.UR.x - area.LL.x, area.UR.y - area.LL.y});
  }
  for (Agnode_t* node : graph.nodes) {
    const double width = ND_width(node) * kPointsPerInch, height = ND_height(node) * kPointsPerInch;
    layout.boxes.push_back({point({ND_coord(node).x - width / 2, ND_coord(node).y + height / 2}), width, height});
  }
  for (Agedge_t* edge : graph.edges) {
    Layout::Curve& curve = layout.arrows.emplace_back();
    if (ED_spl(edge) == nullptr || ED_spl(edge)->size == 0 || ED_spl(edge)->list[0].size == 0) continue;
    const bezier& spline = ED_spl(edge)->list[0];
    for (const pointf* at = spline.list; at != spline.list + spline.size; ++at) curve.points.push_back(point(*at));
    curve.tip = spline.eflag != 0 ? point(spline.ep) : curve.points.back();
    if (ED_label(edge) != nullptr) curve.label = point(ED_label(edge)->pos);
  }
  return layout;
}

}  // namespace

std::string dot_of(const Picture& picture) {
  const Graph graph(picture, true);
  char* bytes = nullptr;
  size_t size = 0;
  std::FILE* stream = open_memstream(&bytes, &size);
  if (stream == nullptr) throw std::bad_alloc();
  agwrite(graph.root, stream);
  std::fclose(stream);
  std::string dot(bytes, size);
  std::free(bytes);
  return dot;
}

std::optional<Layout> lay_out(const Picture& picture) {
  GVC_t* graphviz = context();
  const Graph graph(picture, false);
  if (gvLayout(graphviz, graph.root, "dot") != 0) return std::nullopt;
  Layout layout = read_layout(graph);
  gvFreeLayout(graphviz, graph.root);
  return layout;
}

std::string graphviz_version() { return gvcVersion(context()); }

}  // namespace gradblame

#else

namespace gradblame {

std::string dot_of(const Picture&) { return {}; }
std::optional<Layout> lay_out(const Picture&) { return std::nullopt; }
std::string graphviz_version() { return {}; }

}  // namespace gradblame

#endif
