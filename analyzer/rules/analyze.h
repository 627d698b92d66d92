#pragma once

#include "analyzer/model/job.h"
#include "analyzer/report/finding.h"

namespace gradblame {

Report analyze(const Job& job);

}  // namespace gradblame
