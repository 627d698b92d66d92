// Watches a run's traces while it goes on, and explains a hang without waiting for the backend's time-out.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include "cli/looker.h"
#include "cli/told_findings.h"

namespace gradblame::cli {

class HangWatch {
 public:
  HangWatch(std::filesystem::path folder, int run, std::chrono::seconds long_silence, ToldFindings& told);

  // Call about once a second. True once the job is proven to hang, which has then been printed and
  // written as a page.
  bool poll();

  bool job_is_active() const;  // Its traces grow.

 private:
  using Clock = std::chrono::steady_clock;

  std::string progress() const;
  std::string explain(bool after_long_silence) const;  // The gist of the finding, if a hang is proven.

  std::filesystem::path folder_, run_folder_;
  int run_;
  std::chrono::seconds long_silence_;
  std::string last_progress_;
  Clock::time_point last_change_ = Clock::now();
  Looker looker_;
  ToldFindings& told_;
  bool proven_ = false, shown_whereabouts_ = false;
};

}  // namespace gradblame::cli
