// The words that a configuration file may use for findings, and for what was not judged.
#pragma once

#include <string>
#include <vector>

#include "analyzer/finding.h"

namespace gradblame {

inline const std::vector<std::string> kFindingKinds = {
    "unused-parameter", "loss-without-grad",  "nothing-to-train",     "optimizer-mismatch", "inplace-modification",
    "graph-freed",      "marked-ready-twice", "unsynced-gradients",   "rank-divergence",    "rank-lost",
    "fsdp-state",       "idle-parameter",     "needless-find-unused", "must-train",         "must-stay-frozen"};

// A run with no trace, no backward or a missing rank never passes, so those are not here.
inline const std::vector<std::string> kAcceptableGaps = {"compiled",  "engine",     "unobserved",
                                                         "cut-short", "unreadable", "unfinished"};

inline const std::vector<std::string> kLevels = {"error", "warning", "note"};

inline Severity severity_named(const std::string& level) {
  return level == "error" ? Severity::Error : level == "warning" ? Severity::Warning : Severity::Note;
}

}  // namespace gradblame
