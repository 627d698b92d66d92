// Words that differ between PyTorch's Python and C++ interfaces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "analyzer/model/process.h"

namespace gradblame {

// Fills in `{0}`, `{1}`... from `values`, and terms such as `{ddp}` from the table in terms.cpp.
std::string say(const Process& process, std::string_view pattern, const std::vector<std::string>& values = {});

inline std::string python_or_cpp(const Process& process, std::string_view python, std::string_view cpp) {
  return std::string(process.code.native() != nullptr ? cpp : python);
}

}  // namespace gradblame
