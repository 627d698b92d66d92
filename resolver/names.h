// Makes C++ names fit for a report, and tells the user's code from LibTorch's.
#pragma once

#include <string>
#include <string_view>

#include "analyzer/report/finding.h"

namespace gradblame::resolver {

// "Net::forward": demangled, and without return type, template arguments and parameters.
std::string plain_function_name(const char* symbol);

Origin origin_of_source(std::string_view file);

// For code without debug information, where a header's inline function is known only by its namespace.
Origin origin_of_symbol(std::string_view binary, std::string_view function);

}  // namespace gradblame::resolver
