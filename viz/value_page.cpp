// The page of `gradblame diff --values`: the verdict, both runs' curves, and each layer's ratio.
#include <fmt/core.h>

#include <cmath>

#include "viz/charts.h"
#include "viz/html.h"
#include "viz/plain_text.h"
#include "viz/terminal.h"
#include "viz/value_formats.h"

namespace gradblame {
namespace {

constexpr size_t kMostPairsOfCurves = 4;

std::string as_markup(std::string_view text) { return markup_escaped(printable(text)); }

// `this` is code.
std::string prose_markup(std::string_view text) {
  std::string markup;
  bool is_in_code = false;
  for (const char each : as_markup(text)) {
    if (each == '`') is_in_code = !is_in_code;
    markup += each != '`' ? std::string(1, each) : is_in_code ? "<code>" : "</code>";
  }
  return is_in_code ? markup + "</code>" : markup;
}

std::string excerpt_markup(const Frame& frame) {
  std::string lines;
  for (const auto& [number, text] : frame.source) {
    const MarkedLine line = marked_line(frame, number);
    lines +=
        fmt::format(R"(<span class="line{}"><span class="number">{}</span><span>{}<mark>{}</mark>{}</span></span>)",
                    line.marked.empty() ? "" : " marked", number, markup_escaped(line.before),
                    markup_escaped(line.marked), markup_escaped(line.after));
  }
  return fmt::format(R"(<div class="excerpt"><div class="place"><b>{}</b></div><pre>{}</pre></div>)",
                     as_markup(Site{{frame}}.brief()), lines);
}

std::string difference_markup(const ValueDifference& found) {
  std::string markup = fmt::format(R"(<article class="card finding warning"><h2><span class="badge">{}</span> {}</h2>)",
                                   name_of(found.stage), prose_markup(found.message));
  for (const std::string& remark : found.remarks) markup += fmt::format("<p>{}</p>", prose_markup(remark));
  for (const ValueDifference::Place& place : found.places) {
    const Frame *location = place.site.location(), *own = place.site.user_frame();
    if (location == nullptr) continue;
    markup += fmt::format(
        R"(<div class="evidence{}"><p class="label">{}</p>{}{}</div>)",
        &place == found.places.data() ? " is-cause" : "", prose_markup(label_of(place)), excerpt_markup(*location),
        own != nullptr && own != location ? R"(<div class="caller">)" + excerpt_markup(*own) + "</div>" : "");
  }
  markup += R"(<ul class="fixes">)";
  for (const std::string& fix : found.fixes)
    markup += fmt::format("<li><b>Next</b><span>{}</span></li>", prose_markup(fix));
  return markup + "</ul></article>";
}

std::string curves_markup(const ValueComparison& comparison, const Job& first, const Job& second) {
  std::string markup;
  const size_t count = std::min({first.curves().size(), second.curves().size(), kMostPairsOfCurves});
  const std::optional<uint64_t> marked =
      comparison.difference ? std::optional(comparison.difference->step) : std::nullopt;
  for (size_t index = 0; index < count; ++index) {
    const Curve& own = first.curves()[index];
    markup += fmt::format(R"(<div class="card curves">{}<div class="charts">{}</div></div>)",
                          count > 1 ? "<h3>" + as_markup(own.optimizer) + "</h3>" : "",
                          charts_markup({{&own}, {&second.curves()[index], comparison.shift}}, marked));
  }
  return count == 0 ? "" : R"(<h2>Curves</h2><p class="hint">The steps are numbered as in the first run.</p>)" + markup;
}

std::string layers_markup(const ValueComparison& comparison) {
  if (comparison.ratios.layers.empty()) return "";
  double widest = 1;  // In powers of two.
  std::vector<std::string> names;
  for (const LayerRatio& each : comparison.ratios.layers) {
    if (std::isnormal(each.ratio)) widest = std::max(widest, std::abs(std::log2(each.ratio)));
    names.push_back(each.layer);
  }
  const std::string shared = drop_shared_modules(names);
  std::string rows;
  for (size_t index = 0; const LayerRatio& each : comparison.ratios.layers) {
    const double reach = std::isnan(each.ratio) ? 0 : 50 * std::clamp(std::log2(each.ratio) / widest, -1.0, 1.0);
    rows += fmt::format(
        R"(<tr class="{}"><th scope="row"><code>{}</code></th><td>{}</td><td class="bar"><i style="margin-left:{:.1f}%;width:{:.1f}%"></i></td><td>{}</td></tr>)",
        each.differs ? "differs" : "agrees", as_markup(names[index++]), figure(each.ratio), 50 + std::min(reach, 0.0),
        std::abs(reach), std::isnan(each.degrees) ? "" : fmt::format("{:.1f}°", each.degrees));
  }
  return fmt::format(
      R"(<h2>Gradients in step {}</h2><p class="hint">The second run's length over the first's, {}, and the angle between them, from a sample. Those that differ are bold.</p>)"
      R"(<div class="card scroller"><table class="ratios"><thead><tr><th>Layer <code class="hint">{}</code></th><th colspan="2">Ratio</th><th>Angle</th></tr></thead><tbody>{}</tbody></table></div>)",
      comparison.ratios.step, comparison.ratios.precede_clipping ? "before clipping" : "as the optimizer read them",
      as_markup(shared), rows);
}

}  // namespace

std::string render_html(const ValueComparison& comparison, const Job& first, const Job& second) {
  std::string headline = headline_of(comparison);
  headline[0] = static_cast<char>(std::toupper(headline[0]));
  std::string body =
      fmt::format(R"(<h1 class="{}">{}</h1><p class="hint">{}</p>)",
                  comparison.outcome() == Outcome::Passed ? "clean" : "", headline, agreement_of(comparison));
  for (const std::string& obstacle : comparison.obstacles)
    body += fmt::format(R"(<p class="card gap">{}</p>)", prose_markup(obstacle));
  if (comparison.difference) body += difference_markup(*comparison.difference);
  body += curves_markup(comparison, first, second) + layers_markup(comparison);
  const auto folder_of = [](const Job& job) {
    return std::filesystem::path(job.processes[0]->file).parent_path().string();
  };
  return filled_page("comparison.html",
                     {{"title", as_markup(folder_of(first) + " against " + folder_of(second))}, {"body", body}});
}

}  // namespace gradblame
