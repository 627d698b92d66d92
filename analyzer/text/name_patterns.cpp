#include "analyzer/text/name_patterns.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <numeric>
#include <set>

namespace gradblame {
namespace {

// "0-11,14"; empty if it is anything else.
std::vector<std::pair<uint64_t, uint64_t>> parse_ranges(std::string_view text) {
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  const char *at = text.data(), *const end = at + text.size();
  const auto read = [&](uint64_t& number) {
    const auto parsed = std::from_chars(at, end, number);
    at = parsed.ptr;
    return parsed.ec == std::errc();
  };
  const auto skip = [&](char letter) {
    if (at == end || *at != letter) return false;
    ++at;
    return true;
  };
  do {
    auto& [first, last] = ranges.emplace_back();
    if (!read(first)) return {};
    last = first;
    if (skip('-') && !read(last)) return {};
  } while (skip(','));
  if (at != end) ranges.clear();
  return ranges;
}

// Of "Net@train.py:32/weight", "weight".
std::string_view without_root(std::string_view name) { return name.substr(name.find('/') + 1); }

// Ignores case, and the difference between - and _.
size_t edit_distance(std::string_view left, std::string_view right) {
  const auto plain = [](char letter) { return letter == '_' ? '-' : std::tolower(static_cast<unsigned char>(letter)); };
  std::vector<size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : left) {
    size_t diagonal = row[0]++;
    for (size_t column = 1; column < row.size(); ++column) {
      const size_t replaced = diagonal + (plain(letter) == plain(right[column - 1]) ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

NamePattern::NamePattern(std::string_view glob) {
  for (size_t at = 0; at < glob.size(); ++at) {
    if (glob[at] == '*' || glob[at] == '?') {
      tokens_.push_back({glob[at] == '*' ? Token::Type::AnyText : Token::Type::AnyLetter});
      continue;
    }
    if (const size_t close = glob[at] == '{' ? glob.find('}', at) : std::string_view::npos; close < glob.size()) {
      if (auto ranges = parse_ranges(glob.substr(at + 1, close - at - 1)); !ranges.empty()) {
        tokens_.push_back({.type = Token::Type::Number, .ranges = std::move(ranges)});
        at = close;
        continue;
      }
    }
    if (glob[at] == '\\' && at + 1 < glob.size()) ++at;
    if (tokens_.empty() || tokens_.back().type != Token::Type::Text) tokens_.push_back({Token::Type::Text});
    tokens_.back().text += glob[at];
  }
}

void NamePattern::Token::mark_ends(std::string_view name, size_t from, std::vector<bool>& ends) const {
  if (type == Type::AnyText) {
    if (!ends[from]) std::fill(ends.begin() + static_cast<std::ptrdiff_t>(from), ends.end(), true);
  } else if (type == Type::AnyLetter) {
    if (from < name.size()) ends[from + 1] = true;
  } else if (type == Type::Text) {
    if (name.substr(from).starts_with(text)) ends[from + text.size()] = true;
  } else {
    uint64_t number = 0;
    const auto parsed = std::from_chars(name.data() + from, name.data() + name.size(), number);
    const auto holds = [&](const auto& range) { return range.first <= number && number <= range.second; };
    if (parsed.ec == std::errc() && std::any_of(ranges.begin(), ranges.end(), holds))
      ends[static_cast<size_t>(parsed.ptr - name.data())] = true;
  }
}

bool NamePattern::matches_whole(std::string_view text) const {
  if (tokens_.empty()) return text.empty();
  if (!text.starts_with(tokens_[0].text)) return false;
  std::vector<bool> reached(text.size() + 1);  // The places up to which the tokens so far can match.
  reached[0] = true;
  for (const Token& token : tokens_) {
    std::vector<bool> next(reached.size());
    for (size_t from = 0; from < reached.size(); ++from) {
      if (reached[from]) token.mark_ends(text, from, next);
    }
    reached.swap(next);
  }
  return reached.back();
}

bool NamePattern::matches(std::string_view name) const {
  return matches_whole(name) || (without_root(name) != name && matches_whole(without_root(name)));
}

void NamePatterns::add(std::string_view glob) {
  const size_t index = whole_names_.size() + others_.size();
  if (literal_pattern(glob) == glob) {
    whole_names_.emplace(glob, index);
  } else {
    others_.emplace_back(NamePattern(glob), index);
  }
}

std::vector<size_t> NamePatterns::matching(std::string_view name) const {
  std::vector<size_t> found;
  for (const std::string_view each : std::set{name, without_root(name)}) {
    for (auto [same, end] = whole_names_.equal_range(each); same != end; ++same) found.push_back(same->second);
  }
  for (const auto& [pattern, index] : others_) {
    if (pattern.matches(name)) found.push_back(index);
  }
  return found;
}

std::string literal_pattern(std::string_view name) {
  std::string glob;
  for (const char letter : name) {
    if (std::string_view("*?{\\").find(letter) != std::string_view::npos) glob += '\\';
    glob += letter;
  }
  return glob;
}

std::string nearest_word(std::string_view word, const std::vector<std::string>& choices) {
  std::string nearest;
  size_t limit = std::max<size_t>(word.size() / 3, 2) + 1;
  for (const std::string& choice : choices) {
    if (std::max(choice.size(), word.size()) - std::min(choice.size(), word.size()) >= limit) continue;
    if (const size_t distance = edit_distance(word, choice); distance < limit) {
      limit = distance;
      nearest = choice;
    }
  }
  return nearest;
}

// The usual slips: a module's path without `.*`, a path that starts too far in or out, a typo.
std::string suggest_pattern(std::string_view glob, const std::vector<std::string>& names) {
  const std::string whole(glob), shortened(glob.substr(glob.find('.') + 1));
  for (const std::string& guess : {whole + ".*", "*." + whole, "*." + whole + ".*", shortened, shortened + ".*"}) {
    const NamePattern pattern(guess);
    const auto is_matched = [&](const std::string& name) { return pattern.matches(name); };
    if (guess != "*" && guess != "*.*" && std::any_of(names.begin(), names.end(), is_matched)) return guess;
  }
  std::set<std::string> choices(names.begin(), names.end());
  for (const std::string& name : names) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
      choices.insert(name.substr(0, dot) + ".*");
  }
  return nearest_word(glob, {choices.begin(), choices.end()});
}

}  // namespace gradblame
