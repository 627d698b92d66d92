#include "analyzer/expectations/baseline.h"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "analyzer/expectations/allowances.h"
#include "analyzer/expectations/config.h"
#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

std::string toml_text(std::string_view text) {
  std::ostringstream written;
  written << toml::toml_formatter(toml::value(std::string(text)), toml::format_flags::allow_unicode_strings);
  return written.str();
}

// A name such as Linear@train.py:32/weight must outlive an edit above line 32.
std::string lasting_pattern(const std::string& name) {
  std::string glob = literal_pattern(name);
  const size_t colon = glob.find(':', std::min(glob.find('@'), glob.size()));
  if (colon == std::string::npos) return glob;
  return glob.replace(colon + 1, glob.find_first_not_of("0123456789#", colon + 1) - colon - 1, "*");
}

struct Adoption {
  std::set<std::string> patterns{};
  NamePatterns matcher{};
  bool is_widened = false;                               // It could cover more than today's findings, so it gets a cap.
  std::map<std::string, std::set<std::string>> items{};  // By job, what that cap counts.
};

// The lines that say which findings are meant.
std::string selector_of(const Finding& finding) {
  std::string lines =
      fmt::format("kind = {}\ncause = {}\n", toml_text(name_of(finding.kind)), toml_text(name_of(finding.cause.kind)));
  const Frame* frame = blamed_frame(finding);
  if (!finding.parameters.empty() || frame == nullptr) return lines;
  const std::string file = frame->file.substr(frame->file.rfind('/') + 1);
  const std::string function = frame->function.substr(frame->function.rfind('.') + 1);
  if (!file.empty()) lines += fmt::format("file = {}\n", toml_text(literal_pattern(file)));
  if (!function.empty()) lines += fmt::format("function = {}\n", toml_text(literal_pattern(function)));
  return lines;
}

// A widened pattern also takes in what is allowed already, so that counts towards its cap.
void count_items(Adoption& entry, const JudgedFinding& judged) {
  std::set<std::string>& items = entry.items[judged.job];
  if (entry.patterns.empty()) items.insert(judged.finding.parameters.begin(), judged.finding.parameters.end());
  if (entry.patterns.empty() && judged.finding.parameters.empty()) items.insert(std::to_string(items.size()));
  for (const std::string& name : judged.finding.parameters) {
    if (!entry.matcher.matching(name).empty()) items.insert(name);
  }
}

std::map<std::string, Adoption> entries_for(const Verdict& verdict) {
  std::map<std::string, Adoption> entries;
  for (const JudgedFinding& judged : verdict.findings) {
    if (judged.standing != Standing::Fails) continue;
    Adoption& entry = entries[selector_of(judged.finding)];
    entry.is_widened = entry.is_widened || judged.finding.parameters.empty();
    for (const std::string& name : judged.unexpected) {
      const std::string glob = lasting_pattern(name);
      if (entry.patterns.insert(glob).second) entry.matcher.add(glob);
      entry.is_widened = entry.is_widened || glob != literal_pattern(name);
    }
  }
  for (const JudgedFinding& judged : verdict.findings) {
    const auto entry = entries.find(selector_of(judged.finding));
    if (entry != entries.end() && entry->second.is_widened) count_items(entry->second, judged);
  }
  return entries;
}

std::string written(const std::string& selector, const Adoption& entry, bool in_pyproject) {
  constexpr size_t kLongestLine = 100;
  std::string lines = fmt::format("[[{}allow]]\n{}", in_pyproject ? "tool.gradblame." : "", selector);
  std::vector<std::string> patterns;
  std::transform(entry.patterns.begin(), entry.patterns.end(), std::back_inserter(patterns), toml_text);
  if (const std::string row = "parameters = [" + join(patterns, ", ") + "]\n"; !patterns.empty())
    lines += row.size() <= kLongestLine ? row : "parameters = [\n    " + join(patterns, ",\n    ") + ",\n]\n";
  size_t cap = 0;
  for (const auto& [job, items] : entry.items) cap = std::max(cap, items.size());
  if (cap > 0) lines += fmt::format("at-most = {}\n", cap);
  return lines + "reason = \"baseline\"\n";
}

}  // namespace

std::string with_baseline(std::string text, const std::string& file, const Verdict& verdict) {
  std::string added = text.empty() || text.ends_with('\n') ? "" : "\n";
  for (const auto& [selector, entry] : entries_for(verdict))
    added += (text.empty() && added.empty() ? "" : "\n") + written(selector, entry, is_pyproject(file));
  const bool has_crlf = contains(text, "\r\n");
  for (const char letter : added) text += letter == '\n' && has_crlf ? "\r\n" : std::string(1, letter);
  try {
    Expectations trial;
    add_expectations(trial, text, file);
  } catch (const BadConfig& error) {
    throw BadConfig(
        fmt::format("{} is unchanged, because the baseline cannot be added to it. If it has `allow = [...]`, "
                    "write those as [[allow]] tables first. The result would have failed with: {}",
                    file, error.what()));
  }
  return text;
}

}  // namespace gradblame
