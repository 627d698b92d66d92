// Names each parameter by its path in the outermost module that owns it, without any wrapper's prefix.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// Also settles each module's parent and path, and which parameters were replaced.
void assign_names(Process& process);

std::string loose_name(const Process& process, StackId made);  // Of a tensor that no module owns.

// The same in another run of an edited program. Names that tell two models apart hold a line, which moves.
std::string lasting_name(const Process& process, const std::string& name);

// The module inside any wrappers.
ModuleId unwrapped(const Process& process, ModuleId module);

// Whether the call is in a module's constructor.
bool builds_module(const Process& process, const Call& call);

}  // namespace gradblame
