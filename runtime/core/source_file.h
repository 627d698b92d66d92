#pragma once

#include <string>

namespace gradblame::runtime {

// As UTF-8. Empty if it cannot be read, or is larger than any that people write.
std::string read_python_file(const std::string& path);

}  // namespace gradblame::runtime
