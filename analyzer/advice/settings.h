// DDP's options, and how to set one in the program's own terms, given where its wrapper was built.
#pragma once

#include <string>

#include "analyzer/model/process.h"

namespace gradblame {

bool searches_for_unused(const Process& process);  // Some reducer has find_unused_parameters on.

std::string find_unused_setting(const Process& process, StackId wrapped_at, bool value);
std::string broadcast_buffers_setting(const Process& process, StackId wrapped_at);

}  // namespace gradblame
