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

inline const std::vector<std::string> kCauseKinds = {"backward-inputs",
                                                     "backward-inside-forward",
                                                     "backward-skipped",
                                                     "branch",
                                                     "buffer-broadcast",
                                                     "custom-function",
                                                     "data",
                                                     "deadlock",
                                                     "detach",
                                                     "earlier-backward",
                                                     "exception",
                                                     "gradient-cleared",
                                                     "inplace-op",
                                                     "killed",
                                                     "left-autograd",
                                                     "model-mismatch",
                                                     "never-called",
                                                     "never-frozen",
                                                     "no-grad",
                                                     "no-sync",
                                                     "no-trace",
                                                     "non-differentiable-op",
                                                     "not-in-optimizer",
                                                     "optimizer-step",
                                                     "out-of-memory",
                                                     "output-dropped",
                                                     "output-hidden",
                                                     "parameter-replaced",
                                                     "reentrant-checkpoint",
                                                     "requires-grad-off",
                                                     "root-mismatch",
                                                     "setting",
                                                     "size-mismatch",
                                                     "step-skipped",
                                                     "uneven-steps",
                                                     "unfrozen",
                                                     "unfrozen-after-wrap",
                                                     "unknown",
                                                     "used-outside-forward",
                                                     "wrapper-bypassed"};

// A run with no trace, no backward or a missing rank never passes, so those are not here.
inline const std::vector<std::string> kAcceptableGaps = {"compiled",   "engine",     "unobserved", "cut-short",
                                                         "unreadable", "unfinished", "dropped",    "undecided"};

inline const std::vector<std::string> kLevels = {"error", "warning", "note"};

inline Severity severity_named(const std::string& level) {
  return level == "error" ? Severity::Error : level == "warning" ? Severity::Warning : Severity::Note;
}

}  // namespace gradblame
