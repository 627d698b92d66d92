#pragma once

#include "analyzer/syntax/outline.h"

namespace gradblame::syntax {

// Parses `text`, which begins at `first_line` of its file.
void add_statements(Language language, std::string text, uint32_t first_line, std::vector<Statement>& statements);

}  // namespace gradblame::syntax
