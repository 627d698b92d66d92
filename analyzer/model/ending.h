// How a process ended, and where.
#pragma once

#include <string>

#include "analyzer/model/process.h"

namespace gradblame {

enum class Ending : uint8_t { Finished, Raised, Interrupted, ThreadRaised, BadStatus, Killed, Running, Unknown };

Ending ending_of(const Process& process);

// A predicate, as in "raised KeyError: 'label', at train.py:9".
std::string ending_phrase(const Process& process);

}  // namespace gradblame
