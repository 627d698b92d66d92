#pragma once

#include "analyzer/expectations/verdict.h"
#include "analyzer/model/job.h"

namespace gradblame {

// One verdict for all the jobs of a run. `reports` has one for each job.
Verdict judge(const std::vector<Job>& jobs, const std::vector<Report>& reports, const Expectations& expectations);

// A report's findings and gaps as they are, for the formats that `report` shares with `check`.
Verdict listing_of(const Job& job, const Report& report);

}  // namespace gradblame
