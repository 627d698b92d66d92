// Runs work that may hang or crash, in a child process.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace gradblame {

// work(0), work(1)... in order. A result is empty if its work crashed, threw, or was not done within `limit` for all.
std::vector<std::string> within_time(size_t count, std::chrono::milliseconds limit,
                                     const std::function<std::string(size_t)>& work);

}  // namespace gradblame
