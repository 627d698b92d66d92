#include "analyzer/expectations/config.h"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cctype>
#include <regex>
#include <sstream>

#include "analyzer/text/name_patterns.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

const Words kSettings = {"fail-on", "strict", "must-train", "must-stay-frozen", "accept-not-judged", "allow"};
const Words kAllowanceKeys = {"kind", "parameters", "cause", "file", "function", "at-most", "reason"};

bool has(const Words& words, std::string_view word) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::string advice_on(std::string_view word, const Words& choices) {
  std::string nearest = nearest_word(word, choices);
  for (const std::string& choice : choices) {
    if (nearest.empty() && word.size() > 3 && contains(choice, word)) nearest = choice;
  }
  return nearest.empty() ? "The choices are " + join(choices, ", ") : fmt::format("Did you mean `{}`?", nearest);
}

std::string_view line_of(std::string_view text, uint32_t line) {
  for (; line > 1 && contains(text, "\n"); --line) text.remove_prefix(text.find('\n') + 1);
  return text.substr(0, text.find_first_of("\r\n"));
}

std::string advice_on_syntax(std::string_view problem, std::string_view line) {
  if (contains(problem, "utf-8")) return "Save the file as UTF-8";
  if (contains(line, "\u201C") || contains(line, "\u2018")) return "Use straight quotes";
  if (contains(line, "\u00A0")) return "Replace the no-break space with a plain one";
  if (contains(problem, "redefine")) return "State each key once, and start each allowance with [[allow]]";
  if (contains(problem, "escape")) return "Put text that has a backslash in single quotes";
  if (contains(problem, "expected '='")) return "Write it as key = \"value\"";
  return "Check that text is in quotes, that a list has commas, and that every quote and bracket is closed";
}

// Equal for the spellings of a name that differ in case and punctuation.
std::string letters_of(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (std::isalpha(letter) != 0) letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

bool resembles_our_name(std::string_view name) {
  const std::string letters = letters_of(name);
  return letters == "toolgradblame" || (letters.starts_with("gr") && !nearest_word(letters, {"gradblame"}).empty());
}

// A heading such as [tools.gradblame] or [tool.GradBlame] would leave every expectation unread.
const toml::node* misplaced_section(const toml::table& pyproject) {
  for (const auto& [outer, section] : pyproject) {
    if (resembles_our_name(outer.str())) return &section;
    if (!section.is_table() || !letters_of(outer.str()).starts_with("tool")) continue;
    for (const auto& [inner, table] : *section.as_table()) {
      if (resembles_our_name(inner.str()) && (outer != "tool" || inner != "gradblame")) return &table;
    }
  }
  return nullptr;
}

toml::table parse(std::string_view text, const std::string& file) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const uint32_t line = error.source().begin.line;
    std::string_view problem = error.description();
    if (problem.starts_with("Error while parsing") && contains(problem, ": "))
      problem.remove_prefix(problem.find(": ") + 2);
    throw BadConfig(fmt::format("{}: this is not valid TOML: {}. {}", Mention{file, line}.brief(), problem,
                                advice_on_syntax(problem, line_of(text, line))));
  }
}

Words acceptable_gaps() {
  Words words = all_names<GapKind>();
  std::erase_if(words,
                [](const std::string& word) { return !can_be_accepted(named<GapKind>(word).value_or(GapKind{})); });
  return words;
}

class Reader {
 public:
  Reader(Expectations& expectations, const std::string& file)
      : expectations_(expectations), file_(file), prefix_(is_pyproject(file) ? "tool.gradblame." : "") {}

  void read_file(const toml::table& document) {
    if (prefix_.empty()) return read_settings(document);
    if (const toml::node* stray = document.get("allow"))
      fail(*stray, "in pyproject.toml, an allowance starts with [[tool.gradblame.allow]]");
    if (const toml::node* stray = misplaced_section(document))
      fail(*stray, "gradblame does not read this section. Its heading is [tool.gradblame]");
    const toml::node* section = document["tool"]["gradblame"].node();
    if (section == nullptr) throw NoSection(file_ + " has no [tool.gradblame] table. Add one, or name another file");
    if (!section->is_table()) fail(*section, "`tool.gradblame` must be a table. Start it with [tool.gradblame]");
    read_settings(*section->as_table());
  }

 private:
  template <class Part>
  Mention mention_of(const Part& part) const {
    return {file_, part.source().begin.line};
  }

  template <class Part>
  [[noreturn]] void fail(const Part& part, const std::string& problem) const {
    throw BadConfig(mention_of(part).brief() + ": " + problem);
  }

  std::string text(const toml::node& node, const toml::key& key) const {
    if (!node.is_string()) fail(node, fmt::format("`{}` takes text. Put it in quotes", key.str()));
    if (node.as_string()->get().empty() && key != "reason")
      fail(node, fmt::format("`{}` has an empty text. Fill it in or remove it", key.str()));
    return node.as_string()->get();
  }

  template <class Choice>
  Choice choice(const toml::node& node, const toml::key& key, const Words& choices = all_names<Choice>()) const {
    const std::string word = text(node, key);
    if (!has(choices, word))
      fail(node, fmt::format("`{}` cannot be \"{}\". {}", key.str(), word, advice_on(word, choices)));
    return named<Choice>(word).value_or(Choice{});
  }

  const toml::array& list(const toml::node& node, const toml::key& key) const {
    if (!node.is_array())
      fail(node,
           fmt::format("`{0}` takes a list, as in {0} = [\"{1}\"]", key.str(), node.value_or(std::string("..."))));
    return *node.as_array();
  }

  void add_patterns(std::vector<StatedPattern>& patterns, const toml::node& node, const toml::key& key) const {
    for (const toml::node& item : list(node, key)) patterns.push_back({text(item, key), mention_of(item)});
  }

  void read_settings(const toml::table& table) {
    for (const auto& [key, node] : table) {
      if (key == "fail-on") {
        expectations_.fail_on = choice<Severity>(node, key);
      } else if (key == "strict") {
        if (!node.is_boolean()) fail(node, "`strict` takes true or false, without quotes");
        expectations_.strict = node.as_boolean()->get();
      } else if (key == "must-train" || key == "must-stay-frozen") {
        add_patterns(key == "must-train" ? expectations_.must_train : expectations_.must_stay_frozen, node, key);
      } else if (key == "accept-not-judged") {
        for (const toml::node& item : list(node, key))
          expectations_.accepted_gaps.insert(choice<GapKind>(item, key, acceptable_gaps()));
      } else if (key == "allow") {
        if (!node.is_array())
          fail(key, fmt::format("start each allowance with [[{}allow]], in double brackets", prefix_));
        for (const toml::node& item : *node.as_array()) expectations_.allowances.push_back(read_allowance(item));
      } else {
        fail(key, fmt::format("unknown key `{}`. {}", key.str(), advice_on_setting(key.str())));
      }
    }
  }

  std::string advice_on_setting(std::string_view key) const {
    if (has(kAllowanceKeys, key)) return fmt::format("It belongs in an allowance: put [[{}allow]] above it", prefix_);
    if (key == "tool" || key == "gradblame") return "Only pyproject.toml has a [tool.gradblame] heading: leave it out";
    return advice_on(key, kSettings);
  }

  Allowance read_allowance(const toml::node& entry) const {
    if (!entry.is_table())
      fail(entry, fmt::format("an allowance is a table: write [[{}allow]], then kind = \"...\"", prefix_));
    Allowance allowance{.mention = mention_of(entry)};
    for (const auto& [key, node] : *entry.as_table()) {
      if (key == "kind") {
        allowance.kind = choice<FindingKind>(node, key);
      } else if (key == "cause") {
        allowance.cause = choice<CauseKind>(node, key);
      } else if (key == "parameters") {
        add_patterns(allowance.parameters, node, key);
        if (allowance.parameters.empty()) fail(node, "`parameters` is empty. Name some, or remove the allowance");
      } else if (key == "at-most") {
        if (node.value_exact<int64_t>().value_or(0) < 1) fail(node, "`at-most` takes a whole number from 1 up");
        allowance.at_most = static_cast<size_t>(node.as_integer()->get());
      } else if (has(kAllowanceKeys, key.str())) {
        (key == "file" ? allowance.file : key == "function" ? allowance.function : allowance.reason) = text(node, key);
      } else if (has(kSettings, key.str())) {
        fail(key,
             fmt::format("`{}` is not part of an allowance. Move it above the first [[{}allow]]", key.str(), prefix_));
      } else {
        fail(key, fmt::format("unknown key `{}` in an allowance. {}", key.str(), advice_on(key.str(), kAllowanceKeys)));
      }
    }
    if (!entry.as_table()->contains("kind"))
      fail(entry, "this allowance has no `kind`. Add one, as in kind = \"unused-parameter\"");
    return allowance;
  }

  Expectations& expectations_;
  std::string file_, prefix_;
};

// Without parsing it: whether some heading or dotted key of the file may be meant for gradblame.
bool may_have_section(std::string_view text) {
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    const std::string key = letters_of(line.substr(0, line.find_first_of("=]#")));
    if (contains(key, "gradblame") && (contains(key, "tool") || line.starts_with('['))) return true;
  }
  return false;
}

bool has_section(const fs::path& pyproject, const std::string& shown) {
  std::error_code ignored;
  if (!fs::is_regular_file(pyproject, ignored)) return false;
  const std::string text = read_config_text(pyproject);
  try {
    const toml::table document = parse(text, shown);
    return document["tool"]["gradblame"].node() != nullptr || misplaced_section(document) != nullptr;
  } catch (const BadConfig&) {
    if (may_have_section(text)) throw;
    return false;  // Another tool's mistake is not gradblame's business.
  }
}

// Notepad adds the .txt. Editors' backups, which hold no rule of their own, do not match.
void refuse_misnamed_file(const fs::path& folder, const fs::path& shown) {
  static const std::regex misnamed(R"(\.?grad[-_ ]?blame(rc)?\.toml(\.txt|\.toml)?)", std::regex::icase);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (std::regex_match(name, misnamed) && name != kConfigName &&
        !fs::equivalent(entry, folder / kConfigName, ignored))
      throw BadConfig(fmt::format("gradblame does not read {}. Name it {}", (shown / name).string(), kConfigName));
  }
}

}  // namespace

bool is_pyproject(const fs::path& file) { return file.filename() == "pyproject.toml"; }

fs::path find_config(const fs::path& folder) {
  fs::path upward;
  for (fs::path current = fs::absolute(folder);; current = current.parent_path(), upward /= "..") {
    std::error_code ignored;
    const fs::path own = upward / kConfigName, shared = upward / "pyproject.toml";
    refuse_misnamed_file(current, upward);
    const bool has_own = fs::exists(fs::symlink_status(current / kConfigName, ignored));
    const bool has_shared = has_section(current / shared.filename(), shared.string());
    if (has_own && has_shared)
      throw BadConfig(
          fmt::format("both {} and {} configure gradblame. Move everything into one", own.string(), shared.string()));
    if (has_own || has_shared) return has_own ? own : shared;
    if (current == current.parent_path()) return {};
  }
}

void add_expectations(Expectations& expectations, std::string_view text, const std::string& file) {
  Reader(expectations, file).read_file(parse(text, file));
  if (!file.empty()) expectations.file = file;
}

}  // namespace gradblame
