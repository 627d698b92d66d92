// The conditions that a round of a loop passes after one call and before another.
#pragma once

#include "analyzer/control/control_flow.h"

namespace gradblame {

struct GuardOnWay {
  StackId stack;  // Of the frame whose function has it.
  Guard guard;
  bool ends_training;  // It leaves the loop, or the program.
};

// Those that can keep an execution which has run `first` from reaching `second`, outermost first.
std::vector<GuardOnWay> guards_between(const Code& code, StackId first, StackId second);

}  // namespace gradblame
