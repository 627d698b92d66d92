// A Python file's statements and literals: enough to choose what a trace may keep.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradblame::runtime {

struct PythonOutline {
  static constexpr size_t kTopLevel = SIZE_MAX;

  struct Statement {
    size_t first = 0, last = 0;   // Lines, from 1. Blank lines and comments belong to the statement above them.
    size_t function = kTopLevel;  // The `def` that it stands in.
    size_t body_end = 0;          // Of a `def`, the index after its last statement.
    bool is_constant = false;     // At top level, it does not steer the program, nor read a variable or the rank.
    bool may_give_rank = false;   // It assigns or returns the rank, or returns after that was done.
  };
  struct Literal {
    enum class Type : uint8_t { Text, Key, Digits, Decimals };
    size_t first = 0, size = 0;  // Of a string's content.
    Type type = Type::Text;
  };
  struct Line {
    std::string text;
    size_t statement = 0;
    size_t code_end = 0;  // Before its comment.
    std::vector<Literal> literals{};

    // Both are without the comment. The second keeps each column where it is, and the numbers that may be sizes.
    std::string shortened(bool keeps_keys) const;
    std::string masked() const;
  };

  explicit PythonOutline(std::string_view text);

  std::vector<Statement> statements;
  std::vector<Line> lines;
};

}  // namespace gradblame::runtime
