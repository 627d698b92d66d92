// What PyTorch's error messages mean. These are torch's own words, never the program's.
#pragma once

#include <string_view>

#include "trace/torch_errors.h"

namespace gradblame {

using trace::TorchError;

bool tells_of(std::string_view message, TorchError error);
bool is_autograds_refusal(std::string_view message);  // Of the kinds that can come before any backward.
bool is_about_a_peer(std::string_view message);

}  // namespace gradblame
