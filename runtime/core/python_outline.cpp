#include "runtime/core/python_outline.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>
#include <utility>

#include "runtime/core/python_strings.h"
#include "trace/format.h"
#include "trace/literals.h"

namespace gradblame::runtime {
namespace {

using Text = std::string_view;

using Literal = PythonOutline::Literal;

constexpr size_t kLongestPlainNumber = 3;
constexpr std::array<Text, 3> kSpecialNumbers = {"inf", "-inf", "nan"};
constexpr std::array<Text, 6> kConditions = {"if", "elif", "while", "for", "case", "except"};
constexpr std::array<Text, 14> kOtherSteering = {"else",  "try",      "finally", "with",  "def",    "class", "match",
                                                 "break", "continue", "raise",   "async", "import", "from",  "pass"};
constexpr std::array<Text, 3> kExits = {"exit", "_exit", "quit"};

bool is_word_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

bool is_digit(char letter) { return std::isdigit(static_cast<unsigned char>(letter)) != 0; }

Text word_at(Text text) { return {text.begin(), std::ranges::find_if_not(text, is_word_letter)}; }

bool is_among(Text word, const auto& words) { return std::ranges::find(words, word) != words.end(); }

// What the lexer learns about one statement.
struct Facts {
  size_t indent = 0;
  bool is_function = false, steers = false, is_condition = false, names_rank = false;
  std::vector<std::string> assigned{}, read{};
};

// Follows strings and brackets from line to line.
class Lexer {
 public:
  bool in_statement() const { return depth_ > 0 || string_.is_open() || continues_; }

  static Facts begin_statement(Text line) {
    const size_t indent = line.find_first_not_of(" \t\f");
    const Text code = line.substr(indent), word = word_at(code);
    const size_t next = code.find_first_not_of(" \t", word.size());
    const bool is_variable = next != Text::npos && code[next] == '=';  // `case` and `match` may be.
    const bool is_condition = !is_variable && is_among(word, kConditions);
    return {indent, word == "def" || code.starts_with("async def"),
            is_condition || code.starts_with('@') || (!is_variable && is_among(word, kOtherSteering)), is_condition};
  }

  void read(PythonOutline::Line& line, Facts& facts) {
    const Text text = line.text;
    continues_ = false;
    size_t at = 0;
    while (at < text.size() && (string_.is_open() || text[at] != '#')) {
      const bool is_string = string_.is_open() || text[at] == '"' || text[at] == '\'';
      at += is_string                  ? take_string(line, at, facts)
            : is_word_letter(text[at]) ? take_word(line, at, facts)
                                       : take_sign(text.substr(0, at), text.substr(at), facts);
    }
    line.code_end = string_.is_open() ? at : text.substr(0, at).find_last_not_of(" \t") + 1;
  }

 private:
  // As in table["key"] and {"key": value}, by which a value can be followed.
  bool is_key(Text before, Text content, Text after) const {
    const bool is_subscript = before.size() > 1 && before.ends_with('[') && after.starts_with(']') &&
                              (is_word_letter(before.end()[-2]) || before.end()[-2] == ']' || before.end()[-2] == ')');
    return trace::may_be_key(content) && (is_subscript || (depth_ > 0 && after.starts_with(':')));
  }

  size_t take_string(PythonOutline::Line& line, size_t start, Facts& facts) {
    const Text text = line.text;
    const bool opens = !string_.is_open();
    const size_t first = opens ? string_.open(text, start) : start;
    const auto [end, after] = string_.read(text, first);
    const Text content = text.substr(first, end - first);
    if (trace::names_a_rank(content)) {
      facts.names_rank = true;
    } else if (!content.empty() && !is_among(content, kSpecialNumbers)) {
      const bool as_key = opens && is_key(text.substr(0, start), content, text.substr(after));
      line.literals.push_back({first, content.size(), as_key ? Literal::Type::Key : Literal::Type::Text});
    }
    return after - start;
  }

  static size_t take_word(PythonOutline::Line& line, size_t start, Facts& facts) {
    const Text word = word_at(Text(line.text).substr(start));
    const bool follows_dot = start > 0 && line.text[start - 1] == '.';
    if (is_among(word, kExits) || word == "True" || word == "False") facts.steers = true;
    if (is_among(word, trace::kRankAccessors)) facts.names_rank = true;
    if (!is_digit(word[0]) && !follows_dot) facts.read.emplace_back(word);
    if (is_digit(word[0]) && word.size() > kLongestPlainNumber)
      line.literals.push_back({start, word.size(), follows_dot ? Literal::Type::Decimals : Literal::Type::Digits});
    return word.size();
  }

  size_t take_sign(Text before, Text rest, Facts& facts) {
    const char sign = rest[0];
    const auto follows = [&](Text signs) { return !before.empty() && signs.find(before.back()) != Text::npos; };
    if (sign == '(' || sign == '[' || sign == '{') ++depth_;
    if ((sign == ')' || sign == ']' || sign == '}') && depth_ > 0) --depth_;
    const bool compares = rest.starts_with("==") || follows("=!<>");
    if (sign == '=' && !compares && facts.assigned.empty() && depth_ == 0)
      facts.assigned = follows("+-*/|&") ? facts.read : std::exchange(facts.read, {});
    continues_ = rest == "\\";
    return 1;
  }

  int depth_ = 0;
  PythonString string_;
  bool continues_ = false;
};

Text take_line(Text& text) {
  const size_t end = std::min(text.find_first_of("\r\n"), text.size());
  const Text line = text.substr(0, end);
  text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
  return line;
}

void find_functions(std::vector<PythonOutline::Statement>& statements, const std::vector<Facts>& facts) {
  std::vector<size_t> open;
  for (size_t index = 0; index < statements.size(); ++index) {
    while (!open.empty() && facts[open.back()].indent >= facts[index].indent) open.pop_back();
    if (!open.empty()) statements[index].function = open.back();
    if (facts[index].is_function) open.push_back(index);
    for (const size_t function : open) statements[function].body_end = index + 1;
  }
}

void find_constants(std::vector<PythonOutline::Statement>& statements, const std::vector<Facts>& facts) {
  std::set<Text> variables;
  for (size_t index = 0; index < statements.size(); ++index) {
    if (statements[index].function != PythonOutline::kTopLevel) continue;
    const auto is_variable = [&](Text name) { return variables.contains(name); };
    statements[index].is_constant =
        !facts[index].steers && !facts[index].names_rank && std::ranges::none_of(facts[index].read, is_variable);
    variables.insert(facts[index].assigned.begin(), facts[index].assigned.end());
    if (facts[index].is_function && facts[index].read.size() > 1) variables.insert(facts[index].read[1]);
    if (facts[index].steers && !facts[index].read.empty() && facts[index].read[0] == "for")
      variables.insert(facts[index].read.begin(), facts[index].read.end());
  }
}

void find_sources_of_rank(std::vector<PythonOutline::Statement>& statements, const std::vector<Facts>& facts) {
  std::set<size_t> functions;
  for (size_t index = 0; index < statements.size(); ++index) {
    const Facts& own = facts[index];
    const bool returns = !own.read.empty() && own.read[0] == "return";
    if (own.is_condition || (own.assigned.empty() && !returns)) continue;
    if (own.names_rank) functions.insert(statements[index].function);
    statements[index].may_give_rank = own.names_rank || (returns && functions.contains(statements[index].function));
  }
}

}  // namespace

std::string PythonOutline::Line::shortened(bool keeps_keys) const {
  std::string code = text.substr(0, code_end);
  for (auto literal = literals.rbegin(); literal != literals.rend(); ++literal) {
    if (!keeps_keys || literal->type != Literal::Type::Key)
      code.replace(literal->first, literal->size, trace::kLeftOut);
  }
  return code;
}

std::string PythonOutline::Line::masked() const {
  std::string code = text.substr(0, code_end);
  for (const auto& [first, size, type] : literals) {
    if (type == Literal::Type::Text) code.replace(first, size, size, trace::kTextMask);
    if (type == Literal::Type::Digits && size > trace::kLongestSize) code.replace(first, size, size, trace::kDigitMask);
  }
  return code;
}

PythonOutline::PythonOutline(std::string_view text) : statements{{.first = 1}} {
  std::vector<Facts> facts(1);  // For the comments above the first statement.
  for (Lexer lexer; !text.empty();) {
    const Text line = take_line(text);
    const size_t code = line.find_first_not_of(" \t\f");
    if (!lexer.in_statement() && code != Text::npos && line[code] != '#') {
      statements.push_back({.first = lines.size() + 1});
      facts.push_back(Lexer::begin_statement(line));
    }
    lexer.read(lines.emplace_back(Line{std::string(line), statements.size() - 1}), facts.back());
    statements.back().last = lines.size();
  }
  find_functions(statements, facts);
  find_constants(statements, facts);
  find_sources_of_rank(statements, facts);
}

}  // namespace gradblame::runtime
