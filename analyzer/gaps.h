// What a job's traces do not show, so that silence about it proves nothing.
#pragma once

#include "analyzer/model/job.h"

namespace gradblame {

std::vector<NotJudged> gaps_in_evidence(const Job& job);

// The steps that never came, and the backwards that did not get through. An error among the findings explains these.
std::vector<NotJudged> unfinished_work(const Job& job);

}  // namespace gradblame
