// The last pass over a C++ program's report: its annotations, advice in LibTorch's terms, and why lines are missing.
#pragma once

#include "analyzer/finding.h"
#include "analyzer/model/job.h"

namespace gradblame {

// Leaves a Python program's report as it is.
void adapt_to_native(const Job& job, Report& report);

// annotations.cpp
void apply_annotations(const Process& process, Finding& finding);

// dialect.cpp
void reword_for_libtorch(Finding& finding);

}  // namespace gradblame
