#pragma once

#include <string>

namespace gradblame::syntax {

// Blanks the comments, and masks the literals that analysis does not need. Lines and columns stay where they are.
std::string masked_cpp(const std::string& text);

std::string without_python_comment(const std::string& line);

}  // namespace gradblame::syntax
