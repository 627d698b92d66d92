// How an op's result depends on its operands. An op that is not listed counts as curved in all of them.
#pragma once

#include <cstddef>
#include <string_view>

namespace gradblame::ops {

// Operands are counted from 0, and only tensors count.
bool is_linear_in(std::string_view op, size_t operand);               // While the others stay as they are.
bool are_factors(std::string_view op, size_t operand, size_t other);  // The slope in one depends on the other.

bool gathers(std::string_view op);  // It puts its operands' elements side by side.
bool picks(std::string_view op);    // It takes some elements, and leaves the rest.
bool reduces(std::string_view op, size_t operands);

}  // namespace gradblame::ops
