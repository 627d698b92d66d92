// Finds where a Python string ends. From Python 3.12 on, an f-string's fields may hold strings with its own quotes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradblame::runtime {

class PythonString {
 public:
  bool is_open() const { return !parts_.empty(); }

  // `at` is the place of its first quote. Returns where its content begins.
  size_t open(std::string_view line, size_t at);

  struct End {
    size_t content, quote;  // Both are the line's size if the string goes on.
  };
  End read(std::string_view line, size_t at);

 private:
  struct Part {
    enum class Type : uint8_t { Text, Field, Format } type;
    std::string quote{};
    bool has_fields = false;
    int brackets = 0;
  };

  size_t step_in_text(std::string_view line, size_t at);
  size_t step_in_field(std::string_view line, size_t at);

  std::vector<Part> parts_;  // The outermost first.
};

}  // namespace gradblame::runtime
