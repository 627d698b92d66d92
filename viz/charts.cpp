#include "viz/charts.h"

#include <fmt/core.h>

#include <cmath>

#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

constexpr double kChartWidth = 440, kChartHeight = 190, kPlotLeft = 58, kPlotRight = 428, kPlotTop = 10,
                 kPlotBottom = 166;
constexpr double kLeastSpanForLogarithm = 20;
constexpr size_t kMostDots = 40;

using Quantity = std::optional<float> (*)(const CurvePoint&);

struct Series {
  const char *style, *label;
  std::vector<std::pair<double, double>> points{};  // Step and number.
};

struct Axis {
  double least = INFINITY, most = -INFINITY;
  bool is_logarithmic = false;

  void cover(double number) {
    if (!std::isfinite(number)) return;
    least = std::min(least, number);
    most = std::max(most, number);
  }

  double share_of(double number) const {
    if (most == least) return 0.5;
    return is_logarithmic ? std::log(number / least) / std::log(most / least) : (number - least) / (most - least);
  }

  // About four round numbers.
  std::vector<double> ticks(double least_step) const {
    constexpr double kIntervals = 5;
    if (most == least) return {most};
    const double low = is_logarithmic ? std::log10(least) : least, high = is_logarithmic ? std::log10(most) : most;
    const double rough = std::max((high - low) / kIntervals, is_logarithmic ? 1 : least_step);
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    const double step = unit * (rough > 5 * unit ? 10 : rough > 2 * unit ? 5 : rough > unit ? 2 : 1);
    std::vector<double> found;
    for (int index = 0; index <= kIntervals; ++index) {
      const double tick = (std::ceil(low / step) + index) * step;
      if (tick <= high) found.push_back(is_logarithmic ? std::pow(10, tick) : tick);
    }
    return found;
  }
};

class Chart {
 public:
  explicit Chart(std::vector<Series> series) : series_(std::move(series)) {
    std::erase_if(series_, [](const Series& each) { return each.points.empty(); });
    for (const Series& each : series_) {
      for (const auto& [step, number] : each.points) {
        steps_.cover(step);
        numbers_.cover(number);
      }
    }
    numbers_.is_logarithmic = numbers_.least > 0 && numbers_.most > kLeastSpanForLogarithm * numbers_.least;
  }

  std::string markup(const char* title, std::optional<uint64_t> marked_step) const {
    if (numbers_.least > numbers_.most) return "";
    std::string text = fmt::format(R"(<figure class="chart"><figcaption><b>{}</b>)", title);
    for (const Series& each : series_) {
      if (series_.size() > 1) text += fmt::format(R"(<span class="{}">{}</span>)", each.style, each.label);
    }
    text += fmt::format(R"(</figcaption><svg role="img" viewBox="0 0 {} {}" aria-label="{}, between {} and {}">{})",
                        kChartWidth, kChartHeight, title, figure(numbers_.least), figure(numbers_.most), grid());
    if (const auto step = static_cast<double>(marked_step.value_or(0));
        marked_step && step >= steps_.least && step <= steps_.most)
      text += fmt::format(R"(<path class="marked" d="M{:.1f} {}V{}"/>)", x_of(step), kPlotTop, kPlotBottom);
    for (const Series& each : series_) text += line(each);
    return text + "</svg></figure>";
  }

 private:
  double x_of(double step) const { return kPlotLeft + steps_.share_of(step) * (kPlotRight - kPlotLeft); }
  double y_of(double number) const { return kPlotBottom - numbers_.share_of(number) * (kPlotBottom - kPlotTop); }

  std::string grid() const {
    std::string text = fmt::format(R"(<text x="0" y="{}">step</text>)", kChartHeight - 6);
    for (const double tick : numbers_.ticks(0))
      text += fmt::format(
          R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text class="number" x="{3}" y="{1:.1f}">{4:.6g}</text>)",
          kPlotLeft, y_of(tick), kPlotRight, kPlotLeft - 6, tick + 0.0);
    for (const double tick : steps_.ticks(1))
      text += fmt::format(R"(<text class="step" x="{:.1f}" y="{}">{:.0f}</text>)", x_of(tick), kChartHeight - 6, tick);
    return text;
  }

  // Steps that share a pixel are drawn as their least and their most, so that no spike is lost.
  std::string line(const Series& series) const {
    std::string path, marks;
    for (auto each = series.points.begin(); each != series.points.end();) {
      const double x = std::round(x_of(each->first));
      Axis pixel;
      bool is_finite = true;
      for (; each != series.points.end() && std::round(x_of(each->first)) == x; ++each) {
        pixel.cover(each->second);
        is_finite = is_finite && std::isfinite(each->second);
      }
      if (!is_finite) marks += fmt::format(R"(<path class="odd" d="M{} 0v8"><title>NaN or Inf</title></path>)", x);
      if (pixel.least > pixel.most) continue;
      path += fmt::format("{}{} {:.1f}", path.empty() ? "M" : "L", x, y_of(pixel.most));
      if (pixel.least != pixel.most) path += fmt::format("V{:.1f}", y_of(pixel.least));
      if (series.points.size() <= kMostDots)
        marks += fmt::format(R"(<circle cx="{}" cy="{:.1f}" r="2.5"><title>step {:.0f}: {}</title></circle>)", x,
                             y_of(pixel.most), std::prev(each)->first, figure(pixel.most));
    }
    return fmt::format(R"(<g class="{}"><path d="{}"/>{}</g>)", series.style, path, marks);
  }

  std::vector<Series> series_;
  Axis steps_, numbers_;
};

Series series_of(Series series, const ChartedRun& run, Quantity quantity) {
  for (const CurvePoint& point : run.curve->points) {
    if (const std::optional<float> number = quantity(point))
      series.points.emplace_back(static_cast<double>(point.step) + static_cast<double>(run.shift), *number);
  }
  return series;
}

}  // namespace

std::string charts_markup(const std::vector<ChartedRun>& runs, std::optional<uint64_t> marked_step) {
  const auto of_runs = [&](Quantity quantity) {
    std::vector<Series> all = {
        series_of({"first", runs.size() > 1 ? "first run" : "from backward"}, runs.at(0), quantity)};
    if (runs.size() > 1) all.push_back(series_of({"second", "second run"}, runs[1], quantity));
    return all;
  };
  std::vector<Series> norms = of_runs([](const CurvePoint& each) { return each.norm; });
  if (runs.size() == 1 &&
      std::ranges::any_of(runs[0].curve->points, [](const CurvePoint& each) { return each.clipped_norm.has_value(); }))
    norms.push_back(
        series_of({"second", "after clipping"}, runs[0], [](const CurvePoint& each) { return each.applied_norm(); }));
  return Chart(of_runs([](const CurvePoint& each) { return each.loss; })).markup("Loss", marked_step) +
         Chart(std::move(norms)).markup("Gradient norm", marked_step) +
         Chart(of_runs([](const CurvePoint& each) { return each.rate; })).markup("Learning rate", marked_step);
}

}  // namespace gradblame
