#pragma once

#include <cstddef>

namespace gradblame {

// Where text is shown. The defaults are those of a file or a pipe.
struct Screen {
  static constexpr size_t kWidest = 110, kNarrowest = 40;

  bool colour = false;
  size_t width = kWidest;
};

}  // namespace gradblame
