// What a C++ program said through gradblame/annotations.h.
#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

void apply_annotations(const Process& process, Finding& finding);

}  // namespace gradblame
