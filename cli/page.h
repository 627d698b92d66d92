// The page that every `run` leaves behind.
#pragma once

#include <filesystem>

#include "analyzer/model/job.h"

namespace gradblame::cli {

// Writes the page into the job's run folder, and as OUTPUT/report.html unless that is somebody else's file.
// Says where it is, or why there is none, on standard error. Does not throw.
void write_page(const std::filesystem::path& output, const Job& job, const Report& report);

}  // namespace gradblame::cli
