#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// Fills in everything but the names, in one pass over the trace's landmarks.
void build_from_landmarks(Process& process);

}  // namespace gradblame
