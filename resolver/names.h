// Makes C++ names fit for a report.
#pragma once

#include <string>

namespace gradblame::resolver {

bool is_name_part(char letter);

// "Net::forward": demangled, and without return type, template arguments and parameters.
std::string plain_function_name(const char* symbol);

}  // namespace gradblame::resolver
