// Tells each error and warning while the job still runs, and takes back those that later steps refute.
#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "analyzer/expectations/expectations.h"
#include "cli/looker.h"
#include "cli/told_findings.h"

namespace gradblame::cli {

class FindingWatch {
 public:
  FindingWatch(std::filesystem::path folder, int run, Expectations expectations, ToldFindings& told);

  // Call about once a second. True while a finding stands that has been told, and that rests on something seen.
  bool poll(bool job_is_active);

 private:
  std::string look() const;
  void tell(const std::string& answer);

  std::filesystem::path folder_;
  int run_;
  Expectations expectations_;
  Looker looker_;
  ToldFindings& told_;
  std::map<std::string, std::string> gists_;  // Of all that were ever told, by name.
  std::set<std::string> seen_last_;
  std::map<std::string, bool> standing_;  // With whether it was witnessed.
  int looks_owed_ = 0;
  bool has_told_of_memory_ = false;
};

}  // namespace gradblame::cli
