// Torch's own layers, above all those that were built with inplace=True.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// The frame of the one that runs the op at `stack`. Its module is 0 if there is none.
Call stock_layer_call(const Code& code, StackId stack);

// Inside a Sequential no line calls a layer, so the line that builds it is blamed.
bool is_blamed_where_built(const Process& process, ModuleId layer);

// The one that makes the write at `stack`; 0 if there is none.
ModuleId inplace_layer(const Code& code, StackId stack);

Cause blame_inplace_layer(const Process& process, CauseKind kind, ModuleId layer, StackId write);

std::string build_out_of_place(const Process& process, ModuleId layer);

}  // namespace gradblame
