#pragma once

#include <string>

namespace gradblame::syntax {

// Blanks the comments, and masks the literals that analysis does not need. Lines and columns stay where they are.
std::string masked_cpp(const std::string& text);

}  // namespace gradblame::syntax
