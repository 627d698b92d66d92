// Work on each of a job's ranks, shared among the machine's cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace gradblame {

// Calls `work` with each index below `count`, and throws what that does.
template <class Work>
void for_each_in_parallel(size_t count, const Work& work) {
  constexpr size_t kMostThreads = 8;  // This may run beside the training.
  std::atomic<size_t> next{0};
  const auto take_turns = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  const size_t threads = std::min({count, kMostThreads, size_t{std::thread::hardware_concurrency()}});
  std::vector<std::future<void>> helpers;
  // Where no thread can be started, a helper's turn comes last, and finds nothing left.
  while (helpers.size() + 1 < threads) helpers.push_back(std::async(take_turns));
  take_turns();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace gradblame
