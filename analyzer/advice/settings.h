// How to set one of DDP's options in the program's own terms, given where its wrapper was built.
#pragma once

#include <string>

#include "analyzer/model/process.h"

namespace gradblame {

std::string find_unused_setting(const Process& process, StackId wrapped_at, bool value);
std::string broadcast_buffers_setting(const Process& process, StackId wrapped_at);

}  // namespace gradblame
