// Names the line where a NaN or Inf began, and says why.
#pragma once

#include "analyzer/rules/values/onset.h"

namespace gradblame {

// With its message, cause, step, story and fixes.
Finding explain_onset(const Onset& onset);

std::string class_word(uint16_t classes);  // "NaN" or "Inf"

inline constexpr const char* kRunEager = "for the line inside it, run again with `gradblame run --eager`";

// For a cause that only the ops' values would show.
std::string check_ops_advice(const Process& process);

}  // namespace gradblame
