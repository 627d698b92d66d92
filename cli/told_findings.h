// The findings that `run` has printed while the job ran, so that its last report need not print them again.
#pragma once

#include <chrono>
#include <map>
#include <set>
#include <string>

namespace gradblame::cli {

// A finding goes by its gist_of().
class ToldFindings {
 public:
  void add(const std::string& gist) { told_at_[gist] = Clock::now(); }
  void withdraw(const std::string& gist) { told_at_.erase(gist); }

  std::set<std::string> in_sight() const {
    std::set<std::string> gists;
    for (const auto& [gist, time] : told_at_) {
      if (Clock::now() - time < kStaysInSight) gists.insert(gist);
    }
    return gists;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kStaysInSight{60};  // After that, the job's own output may have buried it.

  std::map<std::string, Clock::time_point> told_at_;
};

}  // namespace gradblame::cli
