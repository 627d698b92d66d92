#include "viz/curve_formats.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "viz/formats.h"
#include "viz/json.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

struct CurveColumn {
  const char* name;
  std::optional<float> (*of)(const CurvePoint&);
};

constexpr auto kCurveColumns = std::to_array<CurveColumn>({
    {"loss", [](const CurvePoint& point) { return point.loss; }},
    {"gradient_norm", [](const CurvePoint& point) { return point.norm; }},
    {"clipped_gradient_norm", [](const CurvePoint& point) { return point.applied_norm(); }},
    {"learning_rate", [](const CurvePoint& point) { return point.rate; }},
});

// The fewest digits that give the same float.
std::string digits_of(float number) { return std::isnan(number) ? "nan" : fmt::format("{}", number); }

// JSON has no NaN or Inf, and null means that a number was not read.
std::string number_json(std::optional<float> number) {
  if (!number) return "null";
  return std::isfinite(*number) ? digits_of(*number) : '"' + digits_of(*number) + '"';
}

// A class may be called anything. A spreadsheet would run a cell that begins with one of these signs.
std::string csv_cell(std::string_view raw) {
  std::string text = printable(raw);
  if (text.find_first_of("=+-@") == 0) text.insert(0, "'");
  if (text.find_first_of(",\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char each : text) quoted.append(each == '"' ? 2 : 1, each);
  return quoted + '"';
}

std::string render_csv(const Job& job, const Report&, const RenderOptions&) {
  std::string text = "step,optimizer";
  for (const CurveColumn& column : kCurveColumns) text.append(",").append(column.name);
  for (const Curve& curve : job.curves()) {
    const std::string optimizer = csv_cell(curve.optimizer);
    for (const CurvePoint& point : curve.points) {
      text += fmt::format("\n{},{}", point.step, optimizer);
      for (const CurveColumn& column : kCurveColumns) {
        const std::optional<float> number = column.of(point);
        text.append(",").append(number ? digits_of(*number) : "");
      }
    }
  }
  return text + "\n";
}

const bool kCsvAdded = add_format("csv", render_csv);

}  // namespace

std::string curves_json(const std::vector<Curve>& curves) {
  std::string text;
  for (const Curve& curve : curves) {
    std::string optimizer = json_text(curve.optimizer);
    optimizer.pop_back();
    text += fmt::format("{}\n    {{\n      \"optimizer\": {}", text.empty() ? "" : ",", optimizer);
    const auto add_list = [&](const char* name, auto cell_of) {
      text += fmt::format(",\n      \"{}\": [", name);
      for (const CurvePoint& point : curve.points)
        text.append(&point != curve.points.data() ? ", " : "").append(cell_of(point));
      text += ']';
    };
    add_list("step", [](const CurvePoint& point) { return std::to_string(point.step); });
    for (const CurveColumn& column : kCurveColumns)
      add_list(column.name, [&](const CurvePoint& point) { return number_json(column.of(point)); });
    text += "\n    }";
  }
  return "[" + text + (text.empty() ? "]" : "\n  ]");
}

}  // namespace gradblame
