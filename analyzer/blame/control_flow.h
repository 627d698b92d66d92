// An `if` dispatches nothing, so conditions and loops are read from the source text, by keyword and indentation.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "analyzer/model/code.h"

namespace gradblame {

struct Guard {
  enum class Type : uint8_t { Condition, Jump, Loop };  // A Jump is an `if` that continues, breaks or returns.
  Type type = Type::Condition;
  uint32_t line = 0;
  std::string text{};
};

// The statements of one function, as far as its source was embedded.
class ControlFlow {
 public:
  struct Statement {
    uint32_t first = 0, last = 0;
    size_t indent = 0;
    std::string text;  // Without comments, and without the strings that are not plain words.
    size_t parent = SIZE_MAX;
    uint32_t block_end = 0;  // The last line of its body, or its own.
    uint32_t choice = 0;     // Its first line that has an `if` or a `?`.
  };

  // Read once for each function.
  static const ControlFlow& of(const Code& code, const Call& call);
  ControlFlow(const Code& code, const Call& call);

  // The statement that holds `line` and the later ones of the same function; of very many, the first and the last.
  std::vector<const Statement*> statements_from(uint32_t line) const;

  uint32_t statement_line(uint32_t line) const;  // The first line of the statement that holds `line`.
  std::string_view statement_text(uint32_t line) const;

  // What kept an execution that ran only the lines `ran` from reaching `target`; the likeliest first.
  std::vector<Guard> guards(uint32_t target, std::set<uint32_t> ran) const;

  std::vector<Guard> loops_around(uint32_t line) const;  // Innermost first.
  std::optional<Guard> function_around(uint32_t line) const;
  std::vector<Guard> decorators_of(uint32_t line) const;  // Those of that function.
  std::vector<Guard> jumps_in(const Guard& loop) const;
  std::vector<Guard> exits_in(const Guard& loop) const;  // The conditions that end the program.
  bool encloses(const Guard& block, uint32_t line) const;

 private:
  size_t index_of(uint32_t line) const;
  size_t function_of(size_t index) const;
  bool is_jump(size_t index) const;
  size_t head_of_chain(size_t index) const;
  bool ran_in_body(size_t index, const std::set<uint32_t>& ran) const;
  bool ran_past_jump(size_t jump, uint32_t target, const std::set<uint32_t>& ran) const;
  Guard guard(size_t index, Guard::Type type) const;

  std::vector<Statement> statements_;
  std::map<size_t, std::vector<size_t>> by_function_;
  uint32_t first_line_ = 0, end_line_ = 0;
};

bool is_name_letter(char letter);
bool depends_on_rank(const Guard& guard);

}  // namespace gradblame
