// Feeds arbitrary bytes to the reader, and what it accepts to the analyzer.
#include <cstdint>
#include <string_view>

#include "tests/fuzz/judge_bytes.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradblame::judge_bytes({reinterpret_cast<const char*>(data), size});
  return 0;
}
