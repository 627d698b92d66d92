// What `check` concludes from reports and expectations, as plain values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzer/expectations/expectations.h"

namespace gradblame {

enum class Standing : uint8_t { Fails, BelowLevel, Allowed };

struct AllowedBy {
  Mention mention;
  std::string reason;
};

struct JudgedFinding {
  Finding finding;
  std::string job{};
  std::string working_folder{};  // What the finding's paths are relative to.
  Standing standing = Standing::Fails;
  std::vector<std::string> unexpected{};  // Its parameters that no allowance covers.
  std::string program{};
  std::vector<AllowedBy> allowed_by{};  // Also those that cover only a part.
};

struct JudgedGap {
  NotJudged gap;
  bool accepted = false;
};

struct UnusedAllowance {
  Mention mention;
  std::string message;
};

struct Verdict {
  std::optional<Outcome> outcome{};  // Empty if a report is only listed, and not checked.
  std::string config{};
  std::vector<std::string> jobs{};
  size_t ranks = 0;        // Of the largest job.
  uint64_t backwards = 0;  // The sum over jobs, each counted on its busiest rank.
  std::vector<std::string> checked{}, not_checked{};
  std::vector<JudgedFinding> findings{};
  std::vector<JudgedGap> gaps{};
  std::vector<UnusedAllowance> unused{};

  size_t count(Standing standing) const;
  Outcome conclusion() const;

  // A gap that no setting accepts.
  void add_gap(NotJudged gap);
};

const char* name_of(Outcome outcome);
const char* name_of(Standing standing);

}  // namespace gradblame
