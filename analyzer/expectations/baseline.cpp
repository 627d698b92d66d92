#include "analyzer/expectations/baseline.h"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <map>
#include <regex>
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
  const std::string_view file = file_name_of(frame->file);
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

std::string toml_list(std::string_view key, const auto& texts) {
  constexpr size_t kLongestLine = 100;
  std::vector<std::string> items;
  std::ranges::transform(texts, std::back_inserter(items), toml_text);
  const std::string row = fmt::format("{} = [{}]\n", key, join(items, ", "));
  return row.size() <= kLongestLine ? row : fmt::format("{} = [\n    {},\n]\n", key, join(items, ",\n    "));
}

std::string written(const std::string& selector, const Adoption& entry, bool in_pyproject) {
  std::string lines = fmt::format("[[{}allow]]\n{}", in_pyproject ? "tool.gradblame." : "", selector);
  if (!entry.patterns.empty()) lines += toml_list("parameters", entry.patterns);
  size_t cap = 0;
  for (const auto& [job, items] : entry.items) cap = std::max(cap, items.size());
  if (cap > 0) lines += fmt::format("at-most = {}\n", cap);
  return lines + "reason = \"baseline\"\n";
}

// What parts a new table from `text`.
std::string gap_after(std::string_view text) { return text.empty() ? "" : text.ends_with('\n') ? "\n" : "\n\n"; }

// With the file's own line ends. `advice` is for a file that would then be wrong.
std::string inserted(std::string text, size_t at, std::string_view lines, const std::string& file,
                     std::string_view advice) {
  const bool has_crlf = contains(text, "\r\n");
  std::string added;
  for (const char letter : lines) added += letter == '\n' && has_crlf ? "\r\n" : std::string(1, letter);
  text.insert(at, added);
  try {
    Expectations trial;
    add_expectations(trial, text, file);
  } catch (const BadConfig& error) {
    throw BadConfig(fmt::format(
        "{} is unchanged, because the baseline cannot be added to it. {}. The result would have failed with: {}", file,
        advice, error.what()));
  }
  return text;
}

bool learns(const Job& job, const std::string& name) {
  const TrainedParameter* trained = job.learning().find(name);
  return trained != nullptr && trained->had_usable_gradient() && !trained->learns_nothing_from();
}

}  // namespace

std::string with_baseline(std::string text, const std::string& file, const Verdict& verdict) {
  std::vector<std::string> tables;
  for (const auto& [selector, entry] : entries_for(verdict))
    tables.push_back(written(selector, entry, is_pyproject(file)));
  const size_t end = text.size();
  const std::string lines = gap_after(text) + join(tables, "\n");
  return inserted(std::move(text), end, lines, file,
                  "If it has `allow = [...]`, write those as [[allow]] tables first");
}

std::vector<std::string> patterns_of_trained(const std::vector<Job>& jobs) {
  std::map<std::string, bool> learns_everywhere;
  for (const Job& job : jobs) {
    if (job.learning().parameters().empty()) continue;  // It only evaluates.
    for (const std::string& name : job.parameter_names())
      learns_everywhere.try_emplace(lasting_pattern(name), true).first->second &= learns(job, name);
  }
  std::vector<std::string> trained, all;
  for (const auto& [pattern, is_trained] : learns_everywhere) {
    all.push_back(pattern);
    if (is_trained) trained.push_back(pattern);
  }
  return fold_names(trained, std::move(all));
}

// A key belongs to the table above it, so this one goes to the top of gradblame's.
std::string with_must_train(std::string text, const std::string& file, const std::vector<std::string>& patterns) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string lines = toml_list("must-train", patterns);
  size_t at = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
  if (is_pyproject(file)) {
    const std::regex header(R"(\s*\[\s*tool\s*\.\s*gradblame\s*\])");
    bool has_table = false;
    for (const std::string& line : split_lines(std::string_view(text).substr(at), "\n")) {
      at += line.size();
      has_table = std::regex_search(line, header, std::regex_constants::match_continuous);
      if (has_table) break;
    }
    lines = (!has_table ? gap_after(text) + "[tool.gradblame]\n" : text[at - 1] == '\n' ? "" : "\n") + lines;
  } else if (at < text.size()) {
    lines += "\n";
  }
  return inserted(std::move(text), at, lines, file,
                  "Give gradblame's settings a [tool.gradblame] line of their own first");
}

}  // namespace gradblame
