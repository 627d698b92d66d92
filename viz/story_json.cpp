// What `gradblame why --format json` prints.
#include <cmath>
#include <nlohmann/json.hpp>

#include "viz/json.h"
#include "viz/story_text.h"

namespace gradblame {
namespace {

nlohmann::ordered_json step_ledger_json(const StepLedger& ledger) {
  auto rows = nlohmann::ordered_json::array(), chain = nlohmann::ordered_json::array();
  for (const StepLedger::Row& row : ledger.rows) {
    std::vector<std::string> weights;
    for (const StepLedger::Cell& cell : row.cells) weights.push_back(cell.weight);
    rows.push_back({{"ranks", row.ranks}, {"weights", weights}});
  }
  for (const StepLedger::Link& link : ledger.chain)
    chain.push_back(with_site({{"factor", link.factor}, {"label", link.label}}, link.site));
  return {{"title", ledger.title},
          {"summary", ledger.summary},
          {"backwards", ledger.columns},
          {"rows", rows},
          {"chain", chain}};
}

nlohmann::ordered_json magnitude_json(int cell) {
  if (cell == Magnitudes::kNoSample) return {};
  if (cell == Magnitudes::kNonFinite) return "non-finite";
  return cell == Magnitudes::kZero ? 0 : std::ldexp(1.0, cell);
}

}  // namespace

std::string render_stories_json(const ParameterStories& stories) {
  using Json = nlohmann::ordered_json;
  Json json = {{"schema", 1}, {"stories", Json::array()}, {"untold", stories.untold}, {"ledgers", Json::array()}};
  for (const ParameterStory& story : stories.stories) {
    Json lines = Json::array();
    for (const Evidence& line : story.lines)
      lines.push_back(with_site({{"role", name_of(line.role)}, {"label", line.label}}, line.site));
    json["stories"].push_back({{"subject", story.subject}, {"parameters", story.parameters}, {"lines", lines}});
  }
  for (const StepLedger& ledger : stories.ledgers) json["ledgers"].push_back(step_ledger_json(ledger));
  Json layers = Json::array();
  for (const Magnitudes::Row& row : stories.magnitudes.rows) {
    Json cells = Json::array();
    for (const int cell : row.cells) cells.push_back(magnitude_json(cell));
    layers.push_back({{"layer", row.label}, {"largest_entries", cells}});
  }
  json["magnitudes"] = {
      {"gradient", Magnitudes::kWhichGradient}, {"steps", stories.magnitudes.steps}, {"layers", layers}};
  return json_text(json);
}

}  // namespace gradblame
