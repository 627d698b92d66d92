#pragma once

#include <cstddef>
#include <set>
#include <string>

namespace gradblame {

// Where text is shown. The defaults are those of a file or a pipe.
struct Screen {
  static constexpr size_t kWidest = 110, kNarrowest = 40;

  bool colour = false;
  size_t width = kWidest;
  std::set<std::string> shown{};  // The gist_of() each finding that it has just shown.
};

}  // namespace gradblame
