// How to get the line where the values of ops were not read.
#pragma once

#include "analyzer/model/terms.h"

namespace gradblame {

inline constexpr const char* kRerunEager = "for the line inside it, run again with `gradblame run --eager`";

inline std::string rerun_with_ops(const Process& process) {
  return python_or_cpp(process, "for the line, run again with `gradblame run --values ops`",
                       "for the line, run again with GRADBLAME_VALUES=ops");
}

}  // namespace gradblame
