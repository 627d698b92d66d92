#pragma once

#include "analyzer/model/process.h"

namespace gradblame {

// DDP was told twice in one backward that a parameter was ready.
struct ReadyTwiceFault {
  enum class Reason : uint8_t {
    ReentrantCheckpoint,
    EarlierBackward,
    // DDP took it for unused, because no output of the forward leads to it, and then its gradient came:
    UsedOutsideForward,
    OutputHidden,
    TakenForUnused,  // Why was not seen.
  };

  // One gradient's arrival: in which backward, and inside which op's nested backward, if any.
  struct Arrival {
    StackId backward = 0;
    Ordinal nested_in = 0;
  };

  size_t backward = 0;
  ParameterId parameter = kNone;
  std::vector<Arrival> arrivals{};
  Reason reason = Reason::TakenForUnused;
  Ordinal blamed_op = 0;  // The checkpoint, or what made the hidden output.
  StackId blamed_at = 0;
};

// The message is a predicate, for the parameter's name.
Finding describe(const Process& process, const ReadyTwiceFault& fault);

}  // namespace gradblame
