#include "cli/looker.h"

#include <doctest/doctest.h>

#include <thread>

namespace {

using gradblame::cli::Looker;

std::optional<std::string> answer_to(Looker& looker, size_t bytes_taken, uint64_t most_bytes) {
  looker.start([=] { return std::string(bytes_taken, 'x').substr(bytes_taken - 2); }, most_bytes);
  for (; !looker.is_due(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (std::optional<std::string> answer = looker.collect()) return answer;
  }
  return std::nullopt;
}

}  // namespace

#ifndef __SANITIZE_ADDRESS__  // Which reserves terabytes, and throws no bad_alloc.
TEST_CASE("a look ends at its limit on memory") {
  Looker looker({});
  CHECK(answer_to(looker, 2 * Looker::kMostBytes, Looker::kMostBytes) == std::nullopt);
  CHECK(looker.extent() == gradblame::trace::Extent::Ends);
  CHECK(answer_to(looker, 1 << 20, Looker::kMostBytes) == "xx");
  CHECK(!looker.cannot_afford_any());
}
#endif
