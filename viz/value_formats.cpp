#include "viz/value_formats.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "viz/json.h"
#include "viz/places.h"
#include "viz/plain_text.h"

namespace gradblame {
namespace {

uint64_t step_in_second(const ValueComparison& comparison, uint64_t step) {
  return step - static_cast<uint64_t>(comparison.shift);
}

std::string steps_phrase(uint64_t first, uint64_t last) {
  return first == last ? fmt::format("step {}", first) : fmt::format("steps {} to {}", first, last);
}

std::string agreeing_steps(const ValueComparison& comparison) {
  std::string steps = steps_phrase(comparison.first_step, comparison.last_step);
  if (comparison.shift == 0) return steps;
  return fmt::format("{} (the second run's {})", steps,
                     steps_phrase(step_in_second(comparison, comparison.first_step),
                                  step_in_second(comparison, comparison.last_step)));
}

std::string closeness_of(const ValueComparison& comparison) {
  std::vector<std::string> parts;
  for (const char* what : {"weights", "gradients", "losses", "gradient norms"}) {
    if (const auto found = comparison.closeness.find(what); found != comparison.closeness.end())
      parts.push_back(found->second == 0 ? fmt::format("{} 0", what) : fmt::format("{} {:.0e}", what, found->second));
  }
  return join(parts, ", ");
}

}  // namespace

std::string headline_of(const ValueComparison& comparison) {
  if (!comparison.obstacles.empty()) return "the runs cannot be compared";
  if (!comparison.difference) return "the runs are the same but for rounding, in " + agreeing_steps(comparison);
  const uint64_t step = comparison.difference->step;
  return fmt::format(
      "the runs first differ in the {} of step {}{}", name_of(comparison.difference->stage), step,
      comparison.shift != 0 ? fmt::format(" (the second run's step {})", step_in_second(comparison, step)) : "");
}

std::string agreement_of(const ValueComparison& comparison) {
  if (comparison.first_step == 0 || !comparison.obstacles.empty()) return "";
  std::string text = comparison.difference ? fmt::format("They agree in {}. ", agreeing_steps(comparison)) : "";
  text += fmt::format("Largest relative differences: {}. ", closeness_of(comparison));
  text += comparison.sketched_steps.empty()
              ? "No step was sketched in both, so only the curves were compared."
              : fmt::format("Weights, gradients and updates were compared in {}, and the curves in all.",
                            counted(comparison.sketched_steps.size(), "step"));
  if (comparison.steps_past_rounding > 0)
    text += fmt::format(" Not judged: the next {}, as the runs had drifted apart bit by bit, as rounding makes them.",
                        counted(comparison.steps_past_rounding, "step"));
  if (comparison.steps_left_out > 0 && !comparison.difference)
    text += fmt::format(" Not compared: the {} that only one run has.", counted(comparison.steps_left_out, "step"));
  return text;
}

std::string label_of(const ValueDifference::Place& place) {
  return fmt::format("{} ({} run)", place.label, place.is_in_first ? "first" : "second");
}

std::string render_text(const ValueComparison& comparison, const Screen& screen) {
  Terminal out(screen);
  if (const std::optional<ValueDifference>& found = comparison.difference) {
    out.paragraph(fmt::format("step {}, {}: ", found->step, name_of(found->stage)), style::kYellow, found->message, 2,
                  style::kBold);
    PlaceWriter places(out);
    for (const ValueDifference::Place& place : found->places) {
      const bool is_first = &place == found->places.data();
      if (place.site.location() == nullptr && is_first) continue;
      out.blank();
      places.write(label_of(place), place.site, is_first ? style::kYellow : style::kBlue, is_first ? '^' : '-');
    }
    if (!found->remarks.empty() || !found->fixes.empty()) out.blank();
    for (const std::string& remark : found->remarks) out.paragraph("", nullptr, remark, 0);
    for (const std::string& fix : found->fixes) out.paragraph("next: ", style::kGreen, fix, 6);
    out.blank();
  }
  for (const std::string& obstacle : comparison.obstacles) out.paragraph("not judged: ", style::kYellow, obstacle, 2);
  const std::string agreement = agreement_of(comparison);
  out.paragraph("gradblame: ", style::kBold, headline_of(comparison) + (agreement.empty() ? "." : ". " + agreement), 2);
  return out.take();
}

std::string render_json(const ValueComparison& comparison) {
  using Json = nlohmann::ordered_json;
  Json json = {
      {"schema", 1},
      {"outcome", name_of(comparison.outcome())},
      {"first_difference", nullptr},
      {"not_judged", comparison.obstacles},
      {"step_shift", comparison.shift},
      {"agreeing_steps", comparison.first_step != 0 ? Json{comparison.first_step, comparison.last_step} : Json()},
      {"sketched_steps", comparison.sketched_steps},
      {"steps_past_rounding", comparison.steps_past_rounding},
      {"steps_left_out", comparison.steps_left_out},
      {"closeness", comparison.closeness},
      {"layers_precede_clipping", comparison.ratios.precede_clipping},
      {"layers", Json::array()}};
  for (const LayerRatio& each : comparison.ratios.layers)
    json["layers"].push_back(
        {{"layer", each.layer}, {"ratio", each.ratio}, {"degrees", each.degrees}, {"differs", each.differs}});
  if (const std::optional<ValueDifference>& found = comparison.difference) {
    Json places = Json::array();
    for (const ValueDifference::Place& place : found->places)
      places.push_back(
          with_site({{"label", place.label}, {"location_in", place.is_in_first ? "first" : "second"}}, place.site));
    json["first_difference"] = {{"step", found->step},
                                {"stage", name_of(found->stage)},
                                {"cause", name_of(found->cause)},
                                {"message", found->message},
                                {"parameters", found->parameters},
                                {"places", std::move(places)},
                                {"remarks", found->remarks},
                                {"fixes", found->fixes}};
  }
  return json_text(json);
}

std::string render_markdown(const ValueComparison& comparison) {
  std::string text = fmt::format("### gradblame: {}\n", headline_of(comparison));
  if (const std::optional<ValueDifference>& found = comparison.difference) {
    text += fmt::format("\n**{}**\n\n", markdown_escaped(found->message));
    for (const ValueDifference::Place& place : found->places) {
      if (place.site.location() != nullptr)
        text += fmt::format("- {}\n", markdown_escaped(label_of(place) + ": " + place.site.brief()));
    }
    for (const std::string& remark : found->remarks) text += fmt::format("- {}\n", markdown_escaped(remark));
    for (const std::string& fix : found->fixes) text += fmt::format("- Next: {}\n", markdown_escaped(fix));
  }
  for (const std::string& obstacle : comparison.obstacles)
    text += fmt::format("\nNot judged: {}\n", markdown_escaped(obstacle));
  const std::string agreement = agreement_of(comparison);
  return agreement.empty() ? text : fmt::format("{}\n{}\n", text, agreement);
}

}  // namespace gradblame
