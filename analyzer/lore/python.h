// What functions of the language, its library and the training frameworks do.
#pragma once

#include <string_view>

namespace gradblame::python {

bool is_rank_accessor(std::string_view name);
bool is_rank_variable(std::string_view name);       // Of the environment.
bool is_plain_function(std::string_view function);  // It converts or compares, and has no state.
bool is_module(std::string_view name);
bool gives_numbers(std::string_view function);  // From a tensor.
bool collects(std::string_view method);
bool reads_settings(std::string_view function);
bool varies_by_process(std::string_view function, bool is_builtin);  // It asks a tensor, chance, the clock or a disk.

}  // namespace gradblame::python
