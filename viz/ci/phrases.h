// The sentences that every format of a verdict shares. None is escaped yet.
#pragma once

#include <string>
#include <vector>

#include "analyzer/expectations/verdict.h"

namespace gradblame {

std::string headline_of(const Verdict& verdict);  // "check failed: 1 warning in 3 backward passes on 2 ranks"
std::string scope_of(const Verdict& verdict);     // What was checked and what was not; empty unless it is clean.
std::string sentence_of(const JudgedGap& judged);

// The whole story without source lines, for a place that shows it beside the code.
std::vector<std::string> paragraphs_of(const Finding& finding);

// What did not fail, a line each: a label such as "allowed", and a sentence.
std::vector<std::pair<std::string, std::string>> side_notes_of(const Verdict& verdict);

// Whether a finding is told in full, and not as a side note.
bool is_in_front(const Verdict& verdict, const JudgedFinding& judged);

}  // namespace gradblame
