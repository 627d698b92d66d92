// SARIF 2.1.0, for code scanning and for editors.
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "analyzer/expectations/judge.h"
#include "analyzer/text/wording.h"
#include "viz/ci/formats.h"
#include "viz/ci/phrases.h"
#include "viz/ci/repository.h"
#include "viz/formats.h"
#include "viz/json.h"
#include "viz/patch.h"

namespace gradblame {
namespace {

using Json = nlohmann::ordered_json;

// In a message, brackets would start a link and braces a placeholder.
Json message(std::string_view text) {
  std::string shown;
  for (const char letter : text) {
    if (letter == '[' || letter == ']') shown += '\\';
    if (letter == '{' || letter == '}') shown += letter;
    shown += letter;
  }
  return {{"text", shown}};
}

Json artifact(const std::filesystem::path& path) {
  std::string uri;
  for (const char letter : path.string()) {
    const auto code = static_cast<unsigned char>(letter);
    const bool is_plain = (code < 0x80 && std::isalnum(code) != 0) || contains("/-._~", {&letter, 1});
    uri += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", code);
  }
  if (path.is_absolute()) return {{"uri", "file://" + uri}};
  return {{"uri", uri}, {"uriBaseId", "%SRCROOT%"}};
}

// A frame's columns count bytes, and SARIF's count letters.
size_t letters_before(std::string_view line, uint32_t column) {
  line = line.substr(0, column - 1);
  return static_cast<size_t>(std::count_if(line.begin(), line.end(), [](char byte) { return (byte & 0xC0) != 0x80; }));
}

Json location(const std::string& folder, const Frame& frame) {
  Json physical = {{"artifactLocation", artifact(repository_path(folder, frame.file))}};
  if (frame.line != 0)
    physical["region"] = {{"startLine", frame.line}, {"endLine", std::max(frame.line, frame.end_line)}};
  if (frame.column != 0 && frame.end_column != 0 && frame.source.contains(frame.line) &&
      frame.source.contains(frame.end_line)) {
    physical["region"]["startColumn"] = letters_before(frame.source.at(frame.line), frame.column) + 1;
    physical["region"]["endColumn"] = letters_before(frame.source.at(frame.end_line), frame.end_column) + 1;
  }
  return {{"physicalLocation", physical}};
}

// A changed line keeps its own ending. No region reaches past the end of the file.
Json replacement(const Edit& edit, const LineChange& change) {
  using Position = std::pair<uint32_t, size_t>;
  const auto end_of = [](uint32_t line, const std::string& text) {
    return Position(line, letters_before(text, static_cast<uint32_t>(text.size()) + 1) + 1);
  };
  Position first(change.line, 1), end = first;
  std::string text = change.after.value_or("");
  if (change.before) {
    const bool keeps_ending = change.after || (edit.unended && edit.unended->first == change.line);
    end = keeps_ending ? end_of(change.line, *change.before) : Position(change.line + 1, 1);
  } else if (edit.unended && edit.unended->first < change.line) {
    first = end = end_of(edit.unended->first, edit.unended->second);
    text.insert(0, edit.ending);
  } else {
    text += edit.ending;
  }
  return {
      {"deletedRegion",
       {{"startLine", first.first}, {"startColumn", first.second}, {"endLine", end.first}, {"endColumn", end.second}}},
      {"insertedContent", {{"text", text}}}};
}

Json fix(const std::string& folder, const Edit& edit) {
  Json replacements = Json::array();
  for (const LineChange& change : edit.changes) replacements.push_back(replacement(edit, change));
  return {{"description", message(heading_of(edit))},
          {"artifactChanges", Json::array({{{"artifactLocation", artifact(repository_path(folder, edit.file))},
                                            {"replacements", replacements}}})}};
}

Json result(const JudgedFinding& judged) {
  const Finding& finding = judged.finding;
  Json json = {{"ruleId", name_of(finding.kind)},
               {"level", name_of(finding.severity)},
               {"message", message(join(paragraphs_of(finding), "\n"))}};
  // GitHub refuses the whole file for one result without a location.
  const Frame script{.file = judged.program.empty() ? "." : judged.program, .function = {}, .module = {}, .line = 1};
  const Frame* anchor = anchor_of(finding);
  json["locations"] = Json::array({location(judged.working_folder, anchor != nullptr ? *anchor : script)});
  if (finding.edit && !finding.edit->ending.empty())
    json["fixes"] = Json::array({fix(judged.working_folder, *finding.edit)});
  for (const Evidence& evidence : finding.story) {
    if (evidence.site.user_frame() == nullptr) continue;
    Json related = location(judged.working_folder, *evidence.site.user_frame());
    related.update({{"id", json["relatedLocations"].size() + 1}, {"message", message(evidence.label)}});
    json["relatedLocations"].push_back(related);
  }
  json["properties"] = {{"cause", name_of(finding.cause.kind)},
                        {"parameters", finding.parameters},
                        {"ranks", finding.ranks},
                        {"job", judged.job}};
  return json;
}

Json rule(const std::string& kind) {
  std::string words = kind;
  std::replace(words.begin(), words.end(), '-', ' ');
  return {{"id", kind},
          {"shortDescription", message(words)},
          {"help", message(fmt::format("`gradblame explain {}` tells what this means and how to mend it.", kind))}};
}

Json invocation(const Verdict& verdict) {
  Json notifications = Json::array();
  for (const JudgedGap& judged : verdict.gaps)
    notifications.push_back(
        {{"level", judged.accepted ? "note" : "error"}, {"message", message("Not judged: " + sentence_of(judged))}});
  for (const auto& [mention, text] : verdict.unused)
    notifications.push_back(
        {{"level", "warning"}, {"message", message(fmt::format("Unused allowance at {}: {}", mention.brief(), text))}});
  return {{"executionSuccessful", verdict.outcome != Outcome::CouldNotJudge},
          {"toolExecutionNotifications", notifications}};
}

const bool kSarifAdded = add_format("sarif", [](const Job& job, const Report& report, const RenderOptions&) {
  return render_sarif(listing_of(job, report));
});

}  // namespace

// Allowed findings are left out, so that an allowance closes its alert also where `suppressions` are not read.
std::string render_sarif(const Verdict& verdict) {
  Json results = Json::array(), rules = Json::array();
  std::set<std::string> kinds;
  for (const JudgedFinding& judged : verdict.findings) {
    if (judged.standing == Standing::Allowed) continue;
    results.push_back(result(judged));
    if (kinds.insert(name_of(judged.finding.kind)).second) rules.push_back(rule(name_of(judged.finding.kind)));
  }
  const Json run = {{"tool", {{"driver", {{"name", "gradblame"}, {"version", GRADBLAME_VERSION}, {"rules", rules}}}}},
                    {"invocations", Json::array({invocation(verdict)})},
                    {"columnKind", "unicodeCodePoints"},
                    {"results", results}};
  return json_text(
      {{"$schema", "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"},
       {"version", "2.1.0"},
       {"runs", Json::array({run})}});
}

}  // namespace gradblame
