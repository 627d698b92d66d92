// Globs over parameter names, and guesses at what a mistyped word meant.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradblame {

// `*` is any text, dots included; `?` is one byte; `{0-11,14}` is one of those numbers, as reports fold them.
// A backslash takes the next letter as it is.
class NamePattern {
 public:
  explicit NamePattern(std::string_view glob);

  // `Net@train.py:32/head.weight` is matched as a whole and as `head.weight`.
  bool matches(std::string_view name) const;
  bool matches_whole(std::string_view text) const;

 private:
  struct Token {
    enum class Type : uint8_t { Text, AnyText, AnyLetter, Number } type;
    std::string text{};
    std::vector<std::pair<uint64_t, uint64_t>> ranges{};

    void mark_ends(std::string_view name, size_t from, std::vector<bool>& ends) const;
  };

  std::vector<Token> tokens_;
};

// Many patterns at once. A baseline's are mostly whole names, which are looked up.
class NamePatterns {
 public:
  void add(std::string_view glob);
  std::vector<size_t> matching(std::string_view name) const;  // By the order in which they were added.

 private:
  std::multimap<std::string, size_t, std::less<>> whole_names_;
  std::vector<std::pair<NamePattern, size_t>> others_;
};

std::string literal_pattern(std::string_view name);  // The glob that matches this name.

// Both are empty if nothing comes near.
std::string nearest_word(std::string_view word, const std::vector<std::string>& choices);
std::string suggest_pattern(std::string_view glob, const std::vector<std::string>& names);

}  // namespace gradblame
