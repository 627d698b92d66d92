// Names the line where a NaN or Inf began, and says why.
#pragma once

#include "analyzer/advice/faults/non_finite_causes.h"
#include "analyzer/rules/values/onset.h"

namespace gradblame {

// With its message, cause, step, story and fixes.
Finding explain_onset(const Onset& onset);

}  // namespace gradblame
