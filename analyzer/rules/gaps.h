// What a job's traces do not show, so that silence about it proves nothing.
#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

std::vector<NotJudged> gaps_in_evidence(const Job& job);

// An error among the findings explains these two: the steps that never came, and backwards whose errors were caught.
std::vector<NotJudged> unfinished_work(const Job& job);
std::optional<NotJudged> failing_backwards(const Job& job);

}  // namespace gradblame
