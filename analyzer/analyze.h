#pragma once

#include "analyzer/finding.h"
#include "analyzer/model/job.h"

namespace gradblame {

Report analyze(const Job& job);

}  // namespace gradblame
