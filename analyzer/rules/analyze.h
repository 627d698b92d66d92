// Applies every rule to a job, and makes one report of what they found and of what they could not judge.
#pragma once

#include "analyzer/model/job.h"
#include "analyzer/report/finding.h"

namespace gradblame {

Report analyze(const Job& job);

}  // namespace gradblame
