// The report for a terminal, in the manner of a compiler's errors.
#pragma once

#include <string>

#include "analyzer/report/finding.h"
#include "viz/screen.h"

namespace gradblame {

std::string render_text(const Report& report, const Screen& screen);
std::string render_finding(const Finding& finding, const Screen& screen);
// What a reader would act on. It leaves out the counts and steps, which grow while a job runs.
std::string gist_of(const Finding& finding);

std::string severity_tally(const std::map<Severity, uint64_t>& counts);  // "1 error, 2 notes", or empty.
std::string summary_line(const Report& report);                          // "1 error in 3 backward passes on 2 ranks"

// What a verdict of health covers, and what it does not. For a report with a problem or a gap it is empty.
std::string scope_sentences(const std::vector<std::string>& checked, const std::vector<std::string>& not_checked);
std::string scope_of(const Report& report);

// Where each rank was last seen, with equal ranks grouped.
std::string render_whereabouts(const Report& report, const Screen& screen);

}  // namespace gradblame
