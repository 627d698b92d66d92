#include "analyzer/blame/control_flow.h"

#include <algorithm>
#include <cctype>

#include "analyzer/wording.h"

namespace gradblame {
namespace {

constexpr uint32_t kLongestFunction = 20000;
constexpr uint32_t kMissingLinesAtEnd = 1;
constexpr ptrdiff_t kStatementsAtEachEnd = 200;

// Follows brackets and strings from line to line, and drops comments and the contents of strings.
class Scanner {
 public:
  explicit Scanner(bool is_python) : is_python_(is_python) {}

  bool in_statement() const { return depth_ > 0 || !quote_.empty() || continued_; }

  std::string code_of(std::string_view line) {
    std::string code;
    for (size_t at = 0; at < line.size(); ++at) {
      const std::string_view rest = line.substr(at);
      if (!quote_.empty()) {
        if (rest[0] == '\\') {
          ++at;
        } else if (rest.starts_with(quote_)) {
          at += std::exchange(quote_, {}).size() - 1;
        }
      } else if (rest.starts_with(is_python_ ? "#" : "//")) {
        break;
      } else if (rest[0] == '"' || rest[0] == '\'') {
        quote_ = std::string(is_python_ && rest.starts_with(std::string(3, rest[0])) ? 3 : 1, rest[0]);
        at += quote_.size() - 1;
        code.append("\"").append(key_in(rest)).append("\"");
      } else {
        count_bracket(rest[0]);
        code += rest[0];
      }
    }
    if (quote_.size() == 1) quote_.clear();
    if (!is_python_ && code.ends_with('{')) depth_ = 0;  // The body of a lambda that is an argument.
    continued_ = code.ends_with('\\');
    return code;
  }

 private:
  // A string that is one word, as a dictionary's key is, with a mark that keeps it from being read as a keyword.
  static std::string key_in(std::string_view rest) {
    const auto* end = std::find_if(rest.begin() + 1, rest.end(), [](char letter) { return !is_name_letter(letter); });
    return end != rest.end() && *end == rest[0] && end > rest.begin() + 1 ? "_" + std::string(rest.begin() + 1, end)
                                                                          : "";
  }

  void count_bracket(char letter) {
    if (letter == '(' || letter == '[' || (is_python_ && letter == '{')) ++depth_;
    if ((letter == ')' || letter == ']' || (is_python_ && letter == '}')) && depth_ > 0) --depth_;
  }

  bool is_python_;
  int depth_ = 0;
  std::string quote_;
  bool continued_ = false;
};

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t}"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t{") + 1);
}

bool opens_with(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::any_of(words.begin(), words.end(), [&](std::string_view word) {
    return text.starts_with(word) && mentions(text.substr(0, word.size() + 1), word);
  });
}

bool is_condition(std::string_view text) { return opens_with(text, {"if", "elif", "else", "case", "except"}); }
bool is_loop(std::string_view text) { return opens_with(text, {"for", "while", "async for"}); }

// `done or call()`: outside all brackets stands an operator that can leave out a call.
bool short_circuits(std::string_view text) {
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    depth += static_cast<int>(rest[0] == '(' || rest[0] == '[') - static_cast<int>(rest[0] == ')' || rest[0] == ']');
    const auto starts = [&](std::string_view word) { return rest.starts_with(word); };
    if (depth == 0 && (starts(" and ") || starts(" or ") || starts(" && ") || starts(" || ")))
      return contains(rest, "(") && !is_loop(text);
  }
  return false;
}

bool is_native(std::string_view file) {
  const std::string_view extension = file.substr(std::min(file.rfind('.'), file.size()));
  return extension.starts_with(".c") || extension.starts_with(".h");
}

}  // namespace

const ControlFlow& ControlFlow::of(const Code& code, const Call& call) {
  auto& known = code.flows[{call.file_id, call.function_line}];
  if (known.empty() || call.line < known.back()->first_line_ || call.line >= known.back()->end_line_)
    known.push_back(std::make_shared<ControlFlow>(code, call));
  return *known.back();
}

ControlFlow::ControlFlow(const Code& code, const Call& call) {
  Scanner scanner(!is_native(call.file));
  const uint32_t first =
      std::max({call.function_line, call.line > kLongestFunction ? call.line - kLongestFunction : 0, 1U});
  first_line_ = end_line_ = first;
  for (uint32_t line = first; line - first < 2 * kLongestFunction; end_line_ = ++line) {
    const std::string_view source = code.source_line(call.file_id, line);
    if (source.data() == nullptr && line >= call.line + kMissingLinesAtEnd) break;
    const bool continues = scanner.in_statement() && !statements_.empty();
    const std::string text(trimmed(scanner.code_of(source)));
    if (continues) {
      statements_.back().text += " " + text;
      statements_.back().last = line;
    } else if (!text.empty()) {
      statements_.push_back({line, line, source.find_first_not_of(" \t"), text});
    }
    if ((mentions(text, "if") || contains(" " + text, " ? ")) && statements_.back().choice == 0)
      statements_.back().choice = line;
  }
  std::vector<size_t> open;
  for (size_t index = 0; index < statements_.size(); ++index) {
    while (!open.empty() && statements_[open.back()].indent >= statements_[index].indent) open.pop_back();
    if (!open.empty()) statements_[index].parent = open.back();
    open.push_back(index);
    for (const size_t block : open) statements_[block].block_end = statements_[index].last;
    by_function_[function_of(index)].push_back(index);
  }
}

size_t ControlFlow::index_of(uint32_t line) const {
  const auto found = std::partition_point(statements_.begin(), statements_.end(),
                                          [&](const Statement& each) { return each.last < line; });
  return found != statements_.end() && found->first <= line ? static_cast<size_t>(found - statements_.begin())
                                                            : SIZE_MAX;
}

size_t ControlFlow::function_of(size_t index) const {
  do {
    index = statements_[index].parent;
  } while (index != SIZE_MAX && !opens_with(statements_[index].text, {"def", "async def"}));
  return index;
}

std::vector<const ControlFlow::Statement*> ControlFlow::statements_from(uint32_t line) const {
  std::vector<const Statement*> found;
  const size_t first = index_of(line);
  if (first == SIZE_MAX) return found;
  const std::vector<size_t>& own = by_function_.at(function_of(first));
  for (auto index = std::ranges::lower_bound(own, first); index != own.end(); ++index) {
    if (std::ssize(found) == kStatementsAtEachEnd)
      index = own.end() - std::min(kStatementsAtEachEnd, own.end() - index);
    found.push_back(&statements_[*index]);
  }
  return found;
}

uint32_t ControlFlow::statement_line(uint32_t line) const {
  return index_of(line) == SIZE_MAX ? line : statements_[index_of(line)].first;
}

std::string_view ControlFlow::statement_text(uint32_t line) const {
  return index_of(line) == SIZE_MAX ? std::string_view() : statements_[index_of(line)].text;
}

Guard ControlFlow::guard(size_t index, Guard::Type type) const {
  return {type, statements_[index].first, statements_[index].text};
}

bool ControlFlow::encloses(const Guard& block, uint32_t line) const {
  return line >= block.line && line <= statements_[index_of(block.line)].block_end;
}

bool ControlFlow::is_jump(size_t index) const {
  const Statement& statement = statements_[index];
  if (!is_condition(statement.text)) return false;
  const Statement& last = statements_[index_of(statement.block_end)];
  const bool is_direct = &last == &statement || last.parent == index;
  return is_direct &&
         (mentions(last.text, "continue") || mentions(last.text, "break") || mentions(last.text, "return"));
}

// A bare `else` has no condition of its own.
size_t ControlFlow::head_of_chain(size_t index) const {
  if (!opens_with(statements_[index].text, {"else"}) || mentions(statements_[index].text, "if")) return index;
  for (size_t earlier = index; earlier-- > 0;) {
    if (statements_[earlier].parent == statements_[index].parent) return earlier;
  }
  return index;
}

bool ControlFlow::ran_in_body(size_t index, const std::set<uint32_t>& ran) const {
  const auto next = ran.upper_bound(statements_[index].last);
  return next != ran.end() && *next <= statements_[index].block_end;
}

// A jump was not taken if a line ran that it would have jumped over.
bool ControlFlow::ran_past_jump(size_t jump, uint32_t target, const std::set<uint32_t>& ran) const {
  const std::vector<Guard> loops = loops_around(statements_[jump].first);
  const bool leaves_function =
      loops.empty() || mentions(statements_[index_of(statements_[jump].block_end)].text, "return");
  const auto next = ran.upper_bound(statements_[jump].block_end);
  if (!leaves_function && !encloses(loops[0], target)) return true;
  return next != ran.end() && (leaves_function || encloses(loops[0], *next));
}

std::vector<Guard> ControlFlow::guards(uint32_t target, std::set<uint32_t> ran) const {
  const size_t goal = index_of(target);
  if (goal == SIZE_MAX) return {};
  const std::string& text = statements_[goal].text;
  const bool chooses = (mentions(text, "if") && !opens_with(text, {"elif"})) || contains(text, " ? ");
  if (chooses && (ran.contains(statements_[goal].first) || !is_condition(text) ||
                  statements_[goal].block_end == statements_[goal].last)) {
    return {{Guard::Type::Condition, std::max(statements_[goal].choice, statements_[goal].first), text}};
  }
  // The line ran in another round of its loop, so the loop's other lines prove nothing about this round.
  if (const std::vector<Guard> loops = loops_around(target); ran.contains(statements_[goal].first) && !loops.empty()) {
    std::erase_if(ran, [&](uint32_t line) { return encloses(loops[0], line); });
  } else if (ran.contains(statements_[goal].first)) {
    return short_circuits(text) ? std::vector{guard(goal, Guard::Type::Condition)} : std::vector<Guard>();
  }
  std::vector<std::pair<int, Guard>> found;
  const auto consider = [&](size_t index, Guard::Type type, bool certain) {
    const Guard candidate = guard(head_of_chain(index), type);
    found.emplace_back(
        (certain ? 4 : 0) + (ran.contains(candidate.line) ? 2 : 0) + (depends_on_rank(candidate) ? 1 : 0), candidate);
  };
  for (size_t inner = goal; inner != SIZE_MAX; inner = statements_[inner].parent) {
    const size_t parent = statements_[inner].parent;
    for (size_t sibling = inner; sibling-- > (parent == SIZE_MAX ? 0 : parent + 1);) {
      if (is_jump(sibling) && !ran_past_jump(sibling, target, ran))
        consider(sibling, Guard::Type::Jump, ran_in_body(sibling, ran));
    }
    if (parent == SIZE_MAX || ran_in_body(parent, ran) || opens_with(statements_[parent].text, {"def", "async def"}))
      break;
    if (is_condition(statements_[parent].text))
      consider(parent, Guard::Type::Condition, ran_in_body(head_of_chain(parent), ran));
  }
  if (short_circuits(text)) consider(goal, Guard::Type::Condition, false);
  std::stable_sort(found.begin(), found.end(),
                   [](const auto& left, const auto& right) { return left.first > right.first; });
  std::vector<Guard> ranked;
  for (const auto& [score, candidate] : found) {
    if (ranked.empty() || found[0].first < 4) ranked.push_back(candidate);
  }
  return ranked;
}

std::vector<Guard> ControlFlow::loops_around(uint32_t line) const {
  std::vector<Guard> loops;
  for (size_t index = index_of(line); index != SIZE_MAX; index = statements_[index].parent) {
    if (is_loop(statements_[index].text)) loops.push_back(guard(index, Guard::Type::Loop));
  }
  return loops;
}

std::optional<Guard> ControlFlow::function_around(uint32_t line) const {
  const size_t function = index_of(line) == SIZE_MAX ? SIZE_MAX : function_of(index_of(line));
  return function == SIZE_MAX ? std::nullopt : std::optional(guard(function, Guard::Type::Condition));
}

std::vector<Guard> ControlFlow::decorators_of(uint32_t line) const {
  std::vector<Guard> decorators;
  const std::optional<Guard> function = function_around(line);
  for (size_t index = function ? index_of(function->line) : 0; index-- > 0 && statements_[index].text.starts_with('@');)
    decorators.push_back(guard(index, Guard::Type::Condition));
  return decorators;
}

std::vector<Guard> ControlFlow::jumps_in(const Guard& loop) const {
  std::vector<Guard> jumps;
  for (size_t index = index_of(loop.line) + 1; index < statements_.size() && encloses(loop, statements_[index].first);
       ++index) {
    if (is_jump(index)) jumps.push_back(guard(head_of_chain(index), Guard::Type::Jump));
  }
  return jumps;
}

std::vector<Guard> ControlFlow::exits_in(const Guard& loop) const {
  std::vector<Guard> exits;
  for (size_t index = index_of(loop.line) + 1; index < statements_.size() && encloses(loop, statements_[index].first);
       ++index) {
    const Statement& statement = statements_[index];
    const size_t condition = is_condition(statement.text) ? index : statement.parent;
    const bool ends = contains(statement.text, "exit(") || contains(statement.text, "quit(") ||
                      contains(statement.text, "raise SystemExit");
    if (ends && condition != SIZE_MAX && is_condition(statements_[condition].text))
      exits.push_back(guard(head_of_chain(condition), Guard::Type::Jump));
  }
  return exits;
}

bool is_name_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

bool depends_on_rank(const Guard& guard) {
  const auto words = {"rank",          "RANK",         "is_main",   "is_master",  "is_global_zero",
                      "process_index", "main_process", "main_only", "master_only"};
  return std::any_of(words.begin(), words.end(), [&](const char* word) { return contains(guard.text, word); });
}

}  // namespace gradblame
