#pragma once

#include <cstdint>
#include <string>

namespace gradblame::trace {

struct SourceFile {
  std::string text;  // As UTF-8. Empty if it cannot be read, or is larger than any that people write.
  uint32_t checksum = 0;
};

SourceFile read_source_file(const std::string& path);

}  // namespace gradblame::trace
