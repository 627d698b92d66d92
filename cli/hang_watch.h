// Watches a run's traces while it goes on, and explains a hang without waiting for the backend's time-out.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <string>

namespace gradblame::cli {

class HangWatch {
 public:
  HangWatch(std::filesystem::path folder, int run, std::chrono::seconds long_silence);
  ~HangWatch() { stop_looking(); }
  HangWatch(const HangWatch&) = delete;
  HangWatch& operator=(const HangWatch&) = delete;

  // Call about once a second. True once the job is proven to hang, which has then been printed and
  // written as a page. The analysis runs in a process of its own, whose crash or slowness cannot reach the job.
  bool poll();

 private:
  using Clock = std::chrono::steady_clock;

  std::string progress() const;
  void start_looking();
  void stop_looking();
  void collect_look();
  bool explain(bool after_long_silence) const;

  std::filesystem::path folder_, run_folder_;
  int run_;
  std::chrono::seconds long_silence_;
  std::string last_progress_;
  Clock::time_point last_change_ = Clock::now(), next_look_ = Clock::now();
  Clock::time_point look_began_;
  pid_t looker_ = 0;
  bool proven_ = false, shown_whereabouts_ = false;
};

}  // namespace gradblame::cli
