// Unmasks the lines that findings show, from the source files of a run that this user made.
#pragma once

#include "analyzer/model/job.h"

namespace gradblame::cli {

// As analyze(), with those lines read. Nothing is stored.
Report analyze_with_source(const Job& job);

// That, and keeps those lines beside the traces for later reports.
Report analyze_and_quote(const Job& job);

}  // namespace gradblame::cli
