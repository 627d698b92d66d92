// An edit as lines of a diff.
#pragma once

#include <string>
#include <vector>

#include "analyzer/report/finding.h"

namespace gradblame {

std::string heading_of(const Edit& edit);             // Says whether it is safe, and how to make it.
std::vector<std::string> lines_of(const Edit& edit);  // "12 -     x += y", without context.

// Of a file's bytes. Nothing if the changes do not fit them.
std::optional<std::string> edited(const std::string& text, const std::vector<LineChange>& changes);
std::string unified_diff(const std::string& path, const std::string& old_text, const std::string& new_text);

}  // namespace gradblame
