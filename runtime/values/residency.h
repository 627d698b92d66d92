// Whether memory can be read without paging it in.
#pragma once

#include <cstddef>

namespace gradblame::runtime {

// The process has touched at least half of these pages itself.
bool is_mostly_resident(const void* first, size_t bytes);

}  // namespace gradblame::runtime
