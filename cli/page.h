// The page that every `run` leaves behind.
#pragma once

#include <sys/types.h>

#include <filesystem>

#include "analyzer/model/job.h"

namespace gradblame::cli {

// For a file that quotes the job's source: no wider than its traces'.
mode_t mode_like_traces(const Job& job);

// Writes the page into the job's run folder, and as OUTPUT/report.html unless that is somebody else's file.
// Says where it is, or why there is none, on standard error. Does not throw.
void write_page(const std::filesystem::path& output, const Job& job, const Report& report);

}  // namespace gradblame::cli
