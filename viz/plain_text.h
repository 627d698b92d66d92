// Names, paths and source lines come from the user, and must stay text wherever they are shown.
#pragma once

#include <string>
#include <string_view>

namespace gradblame {

// Valid UTF-8 without control characters: those, and bytes that are no UTF-8, become \xNN. Tabs become spaces.
std::string printable(std::string_view text);

// The number of terminal columns that printable text takes.
size_t display_width(std::string_view text);

}  // namespace gradblame
