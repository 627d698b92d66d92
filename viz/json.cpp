#include "viz/json.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "viz/curve_formats.h"
#include "viz/formats.h"

namespace gradblame {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchemaVersion = 1;

Json frame_json(const Frame& frame) {
  Json json = {
      {"file", frame.file}, {"line", frame.line}, {"function", frame.function}, {"origin", name_of(frame.origin)}};
  if (!frame.module.empty()) json["module"] = frame.module;
  if (!frame.package.empty()) json["package"] = frame.package;
  if (!frame.version.empty()) json["version"] = frame.version;
  if (frame.column != 0)
    json.update({{"column", frame.column}, {"end_line", frame.end_line}, {"end_column", frame.end_column}});
  if (frame.source.contains(frame.line)) json["source"] = frame.source.at(frame.line);
  return json;
}

Json finding_json(const Finding& finding) {
  Json json = {{"kind", name_of(finding.kind)},   {"severity", name_of(finding.severity)},
               {"message", finding.message},      {"context", finding.context},
               {"ranks", finding.ranks},          {"step", finding.step != 0 ? Json(finding.step) : Json()},
               {"parameters", finding.parameters}};
  json["cause"] = with_site({{"kind", name_of(finding.cause.kind)},
                             {"label", finding.cause.label},
                             {"ranks", finding.cause.ranks},
                             {"inferred", finding.cause.is_inferred}},
                            finding.cause.site);
  if (finding.victim) json["victim"] = with_site(Json::object(), *finding.victim);
  json["trails"] = Json::array();
  json["story"] = Json::array();
  for (const Trail& trail : finding.trails) {
    json["trails"].push_back({{"title", trail.title},
                              {"stations", trail.stations},
                              {"cut_after", trail.cut_after ? Json(*trail.cut_after) : Json()}});
  }
  for (const Evidence& evidence : finding.story)
    json["story"].push_back(with_site({{"role", name_of(evidence.role)}, {"label", evidence.label}}, evidence.site));
  json["remarks"] = finding.remarks;
  json["fixes"] = finding.fixes;
  if (!finding.edit) return json;
  json["edit"] = {{"file", finding.edit->file}, {"safe", finding.edit->doubt.empty()}, {"doubt", finding.edit->doubt}};
  json["edit"]["obstacle"] = finding.edit->obstacle;
  const auto or_null = [](const std::optional<std::string>& text) { return text ? Json(*text) : Json(); };
  for (const LineChange& change : finding.edit->changes)
    json["edit"]["changes"].push_back(
        {{"line", change.line}, {"before", or_null(change.before)}, {"after", or_null(change.after)}});
  return json;
}

Json gap_json(const NotJudged& gap) {
  return {{"kind", name_of(gap.kind)}, {"message", gap.message}, {"remedy", gap.remedy}};
}

Json with_mention(Json json, const Mention& mention) {
  json["file"] = mention.file.empty() ? Json() : Json(mention.file);
  json["line"] = mention.line;
  return json;
}

Json judged_json(const JudgedFinding& judged) {
  Json json = {{"standing", name_of(judged.standing)},
               {"job", judged.job},
               {"unexpected", judged.unexpected},
               {"allowed_by", Json::array()},
               {"finding", finding_json(judged.finding)}};
  for (const AllowedBy& allowance : judged.allowed_by)
    json["allowed_by"].push_back(with_mention({{"reason", allowance.reason}}, allowance.mention));
  return json;
}

std::string render_report(const Job& job, const Report& report, const RenderOptions&) {
  Json json = {{"schema", kSchemaVersion}, {"job", report.job},         {"torch", report.torch_version},
               {"ranks", Json::array()},   {"findings", Json::array()}, {"not_judged", Json::array()}};
  json.update({{"program", report.program}, {"started_at", report.started_at}, {"commit", report.commit}});
  for (const RankSummary& rank : report.ranks) {
    json["ranks"].push_back({{"rank", rank.rank},
                             {"backwards", rank.backwards},
                             {"steps", rank.steps},
                             {"collectives", rank.collectives},
                             {"parameters", rank.parameters},
                             {"host", rank.host},
                             {"state", name_of(rank.state)}});
    if (rank.last_seen.location() != nullptr)
      json["ranks"].back()["last_seen"] = frame_json(*rank.last_seen.location());
  }
  for (const Finding& finding : report.findings) json["findings"].push_back(finding_json(finding));
  for (const NotJudged& gap : report.not_judged) json["not_judged"].push_back(gap_json(gap));
  json["checked"] = report.checked;
  json["not_checked"] = report.not_checked;
  json["curves"] = nullptr;
  std::string text = json_text(json);
  return text.replace(text.rfind("null"), std::strlen("null"), curves_json(job.curves()));
}

const bool kJsonAdded = add_format("json", render_report);

}  // namespace

Json with_site(Json json, const Site& site) {
  json["location"] = site.location() != nullptr ? frame_json(*site.location()) : Json();
  json["stack"] = Json::array();
  for (const Frame& frame : site.stack) json["stack"].push_back(frame_json(frame));
  return json;
}

std::string json_text(const Json& json) { return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n"; }

std::string render_json(const Verdict& verdict) {
  Json json = {{"schema", kSchemaVersion},
               {"outcome", name_of(verdict.outcome.value())},
               {"config", verdict.config.empty() ? Json() : Json(verdict.config)},
               {"jobs", verdict.jobs},
               {"backwards", verdict.backwards},
               {"findings", Json::array()},
               {"not_judged", Json::array()},
               {"accepted", Json::array()},
               {"unused_allowances", Json::array()}};
  for (const JudgedFinding& judged : verdict.findings) json["findings"].push_back(judged_json(judged));
  for (const JudgedGap& each : verdict.gaps)
    json[each.accepted ? "accepted" : "not_judged"].push_back(gap_json(each.gap));
  for (const UnusedAllowance& unused : verdict.unused)
    json["unused_allowances"].push_back(with_mention({{"message", unused.message}}, unused.mention));
  return json_text(json);
}

}  // namespace gradblame
