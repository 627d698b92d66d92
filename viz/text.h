// The report for a terminal, in the manner of a compiler's errors.
#pragma once

#include <string>

#include "analyzer/finding.h"

namespace gradblame {

std::string render_text(const Report& report, bool colour);
std::string render_finding(const Finding& finding, bool colour);

// "1 error in 3 backwards on 2 ranks"
std::string severity_tally(const std::map<Severity, uint64_t>& counts);  // "1 error, 2 notes", or empty.
std::string summary_line(const Report& report);

// Where each rank was last seen, with equal ranks grouped.
std::string render_whereabouts(const Report& report, bool colour);

}  // namespace gradblame
