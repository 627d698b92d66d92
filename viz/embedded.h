// The files of docs/findings/ and viz/page/, by their paths in the repository. cmake/embed.cmake defines this.
#pragma once

#include <map>
#include <string_view>

namespace gradblame {

using EmbeddedFiles = std::map<std::string_view, std::string_view>;
const EmbeddedFiles& embedded_files();

}  // namespace gradblame
